"""LFM2's gated short convolution. Its channels do not mix, so each rank takes a run of them."""

from dataclasses import dataclass, replace

from torch import Tensor

from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.ops import Weight
from phalanx.kernels.quantized import GROUP_SIZES
from phalanx.kernels.recurrent import Convolution
from phalanx.shard.cache.state_spec import StateSpec
from phalanx.shard.models.blocks import Projection
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.load import WeightReader
from phalanx.shard.models.mixers import RankShare
from phalanx.shard.models.mixers.recurrent import RecurrentReader, check_convolution
from phalanx.shard.models.slicer import in_turn
from phalanx.shard.weights.partition import split


@dataclass(frozen=True)
class ShortConvSpec:
    channels: int
    width: int
    has_bias: bool
    """For the convolution and for both projections."""

    def __post_init__(self) -> None:
        check_convolution(self.width)

    def cache_spec(self, share: RankShare) -> StateSpec:
        return StateSpec(self.width - 1, self.channels, (self._shares(share)[share.rank],))

    def add_trials(self, subject: Subject, share: RankShare) -> Subject:
        trial = self.width, len(self._shares(share)[share.rank])
        return replace(subject, short_convolutions=subject.short_convolutions | {trial})

    def load(self, reader: WeightReader, layer: int) -> "ShortConv":
        own, shares = RecurrentReader(reader, f"{reader.prefix(layer)}conv."), self._shares(reader.share)
        slicer, ours = reader.slicer, shares[reader.share.rank]
        inputs = slicer.pack_rows(in_turn([f"{own.prefix}in_proj"], [(self.channels, ours)] * 3), self.has_bias)
        convolution = own.convolution("conv", self.width, self.channels, [ours], self.has_bias)
        return ShortConv(layer, inputs, convolution, own.out(shares, ours, self.has_bias))

    def _shares(self, share: RankShare) -> list[range]:
        """Cut on the smallest quantisation group, so that no rank's columns of the last matrix need padding."""
        return split(self.channels, share.size, min(GROUP_SIZES))


@dataclass(frozen=True)
class ShortConv:
    layer: int
    inputs: Weight
    convolution: Convolution
    out: Projection

    def forward(self, x: Tensor, context: StepContext) -> Tensor:
        ops, (layout, states) = context.ops, context.states_of(self.layer)
        convolved = ops.gated_convolve(context.linear(x, self.inputs), self.convolution, states.inputs, layout)
        return self.out.forward([convolved], context)
