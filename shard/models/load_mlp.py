"""Reads one rank's share of an MLP, or of a mixture of them. Every rank has a slice of each expert."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from phalanx.errors import ConfigError
from phalanx.kernels.experts import BiasedScoring
from phalanx.kernels.ops import Weight
from phalanx.shard.models import blocks, mixture
from phalanx.shard.models.architecture import Architecture, BiasedChoice, ExpertNames, MixtureShape, MlpShape
from phalanx.shard.models.slicer import Part, Slicer, in_turn
from phalanx.shard.weights.matrices import ALIGNMENT, Biased, as_tensor
from phalanx.shard.weights.partition import split

_UNGATED = ("gelu", "squared_relu")


@dataclass(frozen=True)
class MlpReader:
    model: Architecture
    slicer: Slicer

    def read(self, prefix: str, shape: MlpShape | MixtureShape) -> blocks.Mlp | mixture.Mixture:
        if isinstance(shape, MlpShape):
            return self._dense(prefix, self.model.names.up, self.model.names.down, shape.width)
        return mixture.Mixture(self.routed(prefix, shape), self._shared(prefix, shape))

    def routed(self, prefix: str, experts: MixtureShape) -> mixture.RoutedExperts:
        slicer, count, latent = self.slicer, experts.count, experts.latent_width
        inner = replace(self, slicer=replace(slicer, hidden_size=latent)) if latent else self
        names = inner.find_layout(prefix, experts.layouts, count)
        router: mixture.Router | mixture.BiasedRouter
        if isinstance(experts.scoring, BiasedChoice):
            router = self._biased_router(prefix, names, count, experts.choices, experts.scoring)
        else:
            router = mixture.Router(self._router(prefix + names.router, count), experts.choices, experts.scoring)
        bank = inner.bank(prefix, names, count, experts.width)
        if not latent:
            return mixture.RoutedExperts(router, bank)
        (into, back), whole = (prefix + name for name in experts.latent), range(latent)
        narrow = slicer.pack_rows([(into, latent, whole)], False)
        if not bank.widths:
            widen = slicer.pack_columns(back, latent, whole, False)
            return mixture.LatentExperts(router, bank, narrow, blocks.ReducedProjection([widen]))
        widen, outputs = slicer.pack_whole_rows(back, whole, False), list(map(len, slicer.output_shares))
        return mixture.LatentExperts(router, bank, narrow, blocks.GatheredProjection(widen, bank.widths[1], outputs))

    def _shared(self, prefix: str, experts: MixtureShape) -> mixture.RoutedExperts | blocks.Mlp | None:
        if not (experts.shared_width and (names := experts.shared)):
            return None
        if not names.router:
            return self._dense(prefix, names.up, names.down, experts.shared_width)
        gate = mixture.Router(self._router(prefix + names.router, 1), 1, "sigmoid")
        return mixture.RoutedExperts(gate, self.bank(prefix, names, 1, experts.shared_width))

    def find_layout(self, prefix: str, layouts: Sequence[ExpertNames], count: int) -> ExpertNames:
        matrices, found = self.slicer.matrices, []
        for names in layouts:
            if (matrices.of_expert(0, count) if names.stacked else matrices).has(prefix + names.down.format(0)):
                found.append(names)
        if len(found) > 1 and all(names.stacked for names in found):
            found = [names for names in found if self._fits(prefix, names, count)] or found
        # If none is found, reading the first will fail, and say what the checkpoint lacks.
        return found[0] if found else layouts[0]

    def _fits(self, prefix: str, names: ExpertNames, count: int) -> bool:
        """Tells a layout from its transpose. One of a gated expert's two matrices may be square, but never both."""
        matrices = self.slicer.matrices.of_expert(0, count, names.transposed)
        up, down = (matrices.stored_shape(prefix + name) for name in (names.up[0], names.down))
        return up[1:] == down[:1] == (self.slicer.hidden_size,)

    def bank(self, prefix: str, names: ExpertNames, count: int, width: int) -> mixture.Bank:
        matrices = self.slicer.matrices

        def each() -> Iterator[tuple[Slicer, list[str], str]]:
            for expert in range(count):
                own = matrices.of_expert(expert, count, names.transposed) if names.stacked else matrices
                slicer = replace(self.slicer, matrices=own, transposed=False)
                yield slicer, [prefix + name.format(expert) for name in names.up], prefix + names.down.format(expert)

        slicer, _, down = next(each())
        shares = self._shares(slicer, down, width)
        if not all(shares):
            raise ConfigError(f"An expert's {width} neurons are too few for {self.slicer.size} shards.")
        return mixture.Bank(
            up=matrices.pack_experts(count, lambda: (self._up(*found, shares, names.interleaved) for found in each())),
            activate=self._activation(),
            down=matrices.pack_experts(count, lambda: (self._down(slicer, down, shares) for slicer, _, down in each())),
            widths=(list(map(len, shares)), list(map(len, slicer.output_shares))) if slicer.gathers else None,
        )

    def _dense(self, prefix: str, up_names: Sequence[str], down_name: str, width: int) -> blocks.Mlp:
        slicer, has_bias = self.slicer, self.model.mlp_bias
        shares = self._shares(slicer, down := prefix + down_name, width)
        up = slicer.pack_rows(self._up_parts(slicer, [prefix + name for name in up_names], down, shares), has_bias)
        order, ours = slicer.matrices.order_inputs(down, width), shares[slicer.rank]
        if not slicer.gathers:
            last = slicer.pack_columns(down, width, order[ours.start : ours.stop], has_bias)
            return blocks.Mlp(up, self._activation(), blocks.ReducedProjection([last]))
        last = slicer.pack_whole_rows(down, order, has_bias)
        widths = list(map(len, shares)), list(map(len, slicer.output_shares))
        return blocks.Mlp(up, self._activation(), blocks.GatheredProjection(last, *widths))

    def _activation(self) -> blocks.Activation:
        return blocks.Activation(*self.model.activation)

    def _router(self, name: str, count: int) -> Weight:
        """A router is whole on every rank, and never rounded: a small error in it changes a token's experts."""
        matrices = self.slicer.matrices
        matrix = matrices.read_as_stored(name, count, self.model.hidden_size)
        bias = matrices.read_dense(f"{name}.bias", (count,), range(count)) if self.model.mlp_bias else None
        return matrices.pack_whole(matrix, bias)

    def _biased_router(
        self, prefix: str, names: ExpertNames, count: int, choices: int, choice: BiasedChoice
    ) -> mixture.BiasedRouter:
        matrices, bias_name = self.slicer.matrices, names.choice_bias or f"{names.router}.e_score_correction_bias"
        matrix = matrices.read_as_stored(prefix + names.router, count, self.model.hidden_size)
        bias = matrices.keep_float(matrices.read_dense(prefix + bias_name, (count,), range(count)))
        scoring = BiasedScoring(bias, choice.groups, choice.kept_groups, choice.renormalises, choice.factor)
        return mixture.BiasedRouter(matrices.keep_float(matrix), choices, scoring)

    @staticmethod
    def _shares(slicer: Slicer, down: str, width: int) -> list[range]:
        unit = ALIGNMENT if slicer.gathers else slicer.matrices.input_unit(down, width, slicer.size)
        return split(width, slicer.size, unit)

    def _up(self, slicer: Slicer, up: list[str], down: str, shares: list[range], interleaved: bool) -> Biased:
        return slicer.by_rows(self._up_parts(slicer, up, down, shares, interleaved), self.model.mlp_bias)

    def _up_parts(
        self, slicer: Slicer, up: list[str], down: str, shares: list[range], interleaved: bool = False
    ) -> list[Part]:
        width, ours = shares[-1].stop, shares[slicer.rank]
        neurons = slicer.matrices.order_inputs(down, width)[ours.start : ours.stop]
        parts: list[Part] = in_turn(up, [(width, neurons)] * (1 if self.model.activation[0] in _UNGATED else 2))
        parts = parts[::-1] if self.model.gate_is_last else parts
        if interleaved:
            parts = [(up[0], 2 * width, torch.cat([2 * as_tensor(neurons) + half for half in (0, 1)]))]
        return parts

    def _down(self, slicer: Slicer, down: str, shares: list[range]) -> Biased:
        width, ours = shares[-1].stop, shares[slicer.rank]
        order = slicer.matrices.order_inputs(down, width)
        if slicer.gathers:
            return slicer.whole_rows(down, order, self.model.mlp_bias)
        return slicer.by_columns(down, width, order[ours.start : ours.stop], self.model.mlp_bias)
