"""Reads one rank's share of an MLP, or of a mixture of them. Every rank has a slice of each expert."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.kernels.ops import Ops, Weight
from phalanx.shard.models import blocks, mixture
from phalanx.shard.models.architecture import Architecture, ExpertNames, MixtureShape, MlpShape
from phalanx.shard.models.slicer import Part, Slicer, in_turn
from phalanx.shard.weights.matrices import ALIGNMENT, Biased, as_tensor
from phalanx.shard.weights.partition import split


@dataclass(frozen=True)
class MlpReader:
    model: Architecture
    slicer: Slicer
    ops: Ops

    def read(self, prefix: str, shape: MlpShape | MixtureShape) -> blocks.Mlp | mixture.Mixture:
        return self._dense(prefix, shape.width) if isinstance(shape, MlpShape) else self._mixture(prefix, shape)

    def _mixture(self, prefix: str, experts: MixtureShape) -> mixture.Mixture:
        names = self.find_layout(prefix, experts.layouts, experts.count)
        router = mixture.Router(self._router(prefix + names.router, experts.count), experts.choices, experts.scoring)
        banks = [(router, self.bank(prefix, names, experts.count, experts.width))]
        if experts.shared_width and (shared := experts.shared):
            gate = mixture.Router(self._router(prefix + shared.router, 1), 1, "sigmoid")
            banks.append((gate, self.bank(prefix, shared, 1, experts.shared_width)))
        return mixture.Mixture(banks)

    def find_layout(self, prefix: str, layouts: Sequence[ExpertNames], count: int) -> ExpertNames:
        matrices = self.slicer.matrices
        for names in layouts:
            if (matrices.of_expert(0, count) if names.stacked else matrices).has(prefix + names.down.format(0)):
                return names
        # Reading this layout will fail, and say what the checkpoint lacks.
        return layouts[0]

    def bank(self, prefix: str, names: ExpertNames, count: int, width: int) -> mixture.Bank:
        matrices = self.slicer.matrices

        def each() -> Iterator[tuple[Slicer, list[str], str]]:
            for expert in range(count):
                own = matrices.of_expert(expert, count) if names.stacked else matrices
                slicer = replace(self.slicer, matrices=own, transposed=names.transposed)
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

    def _dense(self, prefix: str, width: int) -> blocks.Mlp:
        slicer, names, pack = self.slicer, self.model.names, self.slicer.matrices.pack_whole
        shares = self._shares(slicer, down := prefix + names.down, width)
        up = pack(*self._up(slicer, [prefix + name for name in names.up], down, shares))
        last = pack(*self._down(slicer, down, shares))
        if not slicer.gathers:
            return blocks.Mlp(up, self._activation(), blocks.ReducedProjection([last]))
        widths = list(map(len, shares)), list(map(len, slicer.output_shares))
        return blocks.Mlp(up, self._activation(), blocks.GatheredProjection(last, *widths))

    def _activation(self) -> Callable[[Tensor], Tensor]:
        name, settings = self.model.activation
        op = getattr(self.ops, name)
        return lambda x: op(x, *settings)

    def _router(self, name: str, count: int) -> Weight:
        """A router is whole on every rank, and never rounded: a small error in it changes a token's experts."""
        matrices = self.slicer.matrices
        matrix = matrices.read_as_stored(name, count, self.model.hidden_size)
        bias = matrices.read_dense(f"{name}.bias", (count,), range(count)) if self.model.mlp_bias else None
        return matrices.pack_whole(matrix, bias)

    @staticmethod
    def _shares(slicer: Slicer, down: str, width: int) -> list[range]:
        return split(width, slicer.size, ALIGNMENT if slicer.gathers else slicer.matrices.input_unit(down, width))

    def _up(self, slicer: Slicer, up: list[str], down: str, shares: list[range], interleaved: bool = False) -> Biased:
        width, ours = shares[-1].stop, shares[slicer.rank]
        neurons = slicer.matrices.order_inputs(down, width)[ours.start : ours.stop]
        parts: list[Part] = in_turn(up, [(width, neurons)] * (1 if self.model.activation[0] == "gelu" else 2))
        parts = parts[::-1] if self.model.gate_is_last else parts
        if interleaved:
            parts = [(up[0], 2 * width, torch.cat([2 * as_tensor(neurons) + half for half in (0, 1)]))]
        return slicer.by_rows(parts, self.model.mlp_bias)

    def _down(self, slicer: Slicer, down: str, shares: list[range]) -> Biased:
        width, ours = shares[-1].stop, shares[slicer.rank]
        order = slicer.matrices.order_inputs(down, width)
        if slicer.gathers:
            return slicer.whole_rows(down, order, self.model.mlp_bias)
        return slicer.by_columns(down, width, order[ours.start : ours.stop], self.model.mlp_bias)
