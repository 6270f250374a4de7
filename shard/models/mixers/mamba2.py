"""Mamba-2, as in Nemotron-H and Granite 4. `Ops.selective_scan` has the maths."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.ops import Weight
from phalanx.kernels.recurrent import Convolution, GroupNorm, SelectiveScan
from phalanx.shard.cache.state_spec import StateSpec
from phalanx.shard.models.blocks import Projection
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.load import WeightReader
from phalanx.shard.models.mixers import RankShare
from phalanx.shard.models.mixers.recurrent import RecurrentHeads, RecurrentReader, placed
from phalanx.shard.models.slicer import in_turn


def read_step_limits(given: Any) -> tuple[float, float]:
    """From a config's time_step_limit. transformers 5 writes infinity as {"__float__": "Infinity"}."""
    limits = [float(limit["__float__"] if isinstance(limit, Mapping) else limit) for limit in given or (0, math.inf)]
    if len(limits) != 2 or not 0 <= limits[0] <= limits[1]:
        raise ConfigError(
            f"The model's config.json has {given!r} for time_step_limit, which must be two rising limits."
        )
    # Some configs spell "no limit" as a number that float32 cannot hold.
    return limits[0], limits[1] if limits[1] < torch.finfo(torch.float32).max else math.inf


@dataclass(frozen=True)
class Mamba2Spec:
    heads: RecurrentHeads
    module: str
    """The mixer's name in the checkpoint, after the layer's prefix."""
    projection_bias: bool
    convolution_bias: bool
    step_limits: tuple[float, float]

    def cache_spec(self, share: RankShare) -> StateSpec:
        return self.heads.state_spec(share)

    def add_trials(self, subject: Subject, share: RankShare) -> Subject:
        return replace(subject, scans=subject.scans | {(self.heads.convolution_width, self.heads.of_rank(share))})

    def load(self, reader: WeightReader, layer: int) -> "Mamba2":
        own, heads, share = RecurrentReader(reader, f"{reader.prefix(layer)}{self.module}."), self.heads, reader.share
        (keys, values, scalars), ours = heads.sections(share), heads.of_rank(share)
        # A checkpoint has z, x, B, C and dt, and convolves x, B and C. The ops take C, B, x, z and dt.
        *reversed_parts, steps = in_turn([f"{own.prefix}in_proj"], [values, values, keys, keys, scalars])
        inputs = reader.slicer.pack_rows([*reversed_parts[::-1], steps], self.projection_bias)
        channels = 2 * keys[0] + values[0], placed([values, keys, keys])[::-1]
        shares = heads.shares(share.size)
        cuts_groups = any(part.start % ours.per_group for part in shares)
        # In a sum over the ranks, a rank that only repeats a head must not count that head again.
        counted = shares[share.rank] if cuts_groups else heads.held(share)
        own_heads = [head - counted.start if head in counted else -1 for head in range(heads.count)]
        return Mamba2(
            layer,
            inputs,
            own.convolution("conv1d", heads.convolution_width, *channels, self.convolution_bias),
            SelectiveScan(
                ours, own.rates(*scalars), own.vector("dt_bias", *scalars), own.vector("D", *scalars), self.step_limits
            ),
            GroupNorm(ours, own.vector("norm.weight", *values), reader.model.norm_eps),
            torch.tensor(own_heads, dtype=torch.int32, device=share.ops.device),
            cuts_groups,
            own.out_of_heads(heads, self.projection_bias),
        )


@dataclass(frozen=True)
class Mamba2:
    layer: int
    inputs: Weight
    convolution: Convolution
    scan: SelectiveScan
    norm: GroupNorm
    own_heads: Tensor
    """This rank's index of each of the model's heads, or -1 if another rank counts it."""
    cuts_groups: bool
    """Whether any of the norm's groups is spread over several ranks. It is the same on every rank."""
    out: Projection

    def forward(self, x: Tensor, context: StepContext) -> Tensor:
        ops, (layout, states) = context.ops, context.states_of(self.layer)
        projected = context.linear(x, self.inputs)
        convolved = ops.convolve(projected, self.convolution, states.inputs, layout)
        scanned = ops.selective_scan(convolved, projected, self.scan, states.heads, layout)
        squares = ops.head_squares(scanned, self.own_heads, self.norm.heads.value_size)
        # One rank counts each head, so this sum is exact: all terms but one are zero.
        ops.norm_groups(scanned, self.norm, context.group.all_reduce(squares) if self.cuts_groups else squares)
        return self.out.forward([scanned], context)
