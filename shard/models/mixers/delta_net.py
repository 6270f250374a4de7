"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5. `Ops.delta_rule` has the maths."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.ops import Weight
from phalanx.kernels.recurrent import Convolution, DeltaRule
from phalanx.shard.cache.state_spec import StateSpec
from phalanx.shard.models.blocks import Projection
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.load import WeightReader
from phalanx.shard.models.mixers import RankShare
from phalanx.shard.models.mixers.recurrent import RecurrentHeads, RecurrentReader
from phalanx.shard.models.slicer import Part, by_groups, in_turn
from phalanx.shard.weights.matrices import Matrix, fuse, is_one_coding


@dataclass(frozen=True)
class DeltaNetSpec:
    heads: RecurrentHeads
    is_grouped: bool
    """Whether the checkpoint has two input projections, each with a key head's rows together, and not four."""

    def cache_spec(self, share: RankShare) -> StateSpec:
        return self.heads.state_spec(share)

    def add_trials(self, subject: Subject, share: RankShare) -> Subject:
        trial = self.heads.convolution_width, self.heads.of_rank(share)
        return replace(subject, delta_rules=subject.delta_rules | {trial})

    def load(self, reader: WeightReader, layer: int) -> "DeltaNet":
        own, heads = RecurrentReader(reader, f"{reader.prefix(layer)}linear_attn."), self.heads
        held, state, slicer = heads.held(reader.share), heads.state_spec(reader.share), reader.slicer
        # Quantisers leave the few rows of b and a dense. Fusing them with the rest would make all of the rest dense.
        runs: list[tuple[list[Matrix], list[Part]]] = []
        for parts in self._inputs(own.prefix, reader.share):
            matrix, _ = slicer.by_rows(parts, False)
            if not (runs and is_one_coding([*runs[-1][0], matrix])):
                runs.append(([], []))
            runs[-1][0].append(matrix)
            runs[-1][1].extend(parts)
        return DeltaNet(
            layer,
            [slicer.adaptable(slicer.matrices.pack_whole(fuse(run)), parts, slicer.hidden_size) for run, parts in runs],
            own.convolution("conv1d", heads.convolution_width, state.channels, state.held_channels, has_bias=False),
            DeltaRule(
                heads.of_rank(reader.share),
                rates=own.rates(heads.count, held),
                step_biases=own.vector("dt_bias", heads.count, held),
                norm=own.vector("norm.weight", heads.value_size, range(heads.value_size)),
                eps=reader.model.norm_eps,
            ),
            own.out_of_heads(heads, has_bias=False),
        )

    def _inputs(self, prefix: str, share: RankShare) -> list[list[Part]]:
        """Our queries, keys, values and gates, and then our b and a, in sets that a checkpoint quantises alike."""
        (keys, values, scalars), name = self.heads.sections(share), f"{prefix}in_proj_"
        if self.is_grouped:
            wide = by_groups(f"{name}qkvz", self.heads.groups, [keys, keys, values, values])
            return [[wide], [by_groups(f"{name}ba", self.heads.groups, [scalars, scalars])]]
        convolved = in_turn([f"{name}qkv"], [keys, keys, values])
        return [convolved, [(f"{name}z", *values)], in_turn([f"{name}b", f"{name}a"], [scalars, scalars])]


@dataclass(frozen=True)
class DeltaNet:
    layer: int
    inputs: Sequence[Weight]
    """Their outputs, side by side, are what `Ops.delta_rule` calls `projected`."""
    convolution: Convolution
    rule: DeltaRule
    out: Projection

    def forward(self, x: Tensor, context: StepContext) -> Tensor:
        ops, (layout, states) = context.ops, context.states_of(self.layer)
        projected, *rest = (context.linear(x, weight) for weight in self.inputs)
        for part in rest:
            projected = ops.join_columns(projected, part)
        convolved = ops.convolve(projected, self.convolution, states.inputs, layout)
        return self.out.forward([ops.delta_rule(convolved, projected, self.rule, states.heads, layout)], context)
