"""What the recurrent mixers share: how their heads are split over the ranks, and how their weights are read."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.kernels.recurrent import Convolution, StateHeads
from phalanx.shard.cache.state_spec import StateSpec
from phalanx.shard.models.architecture import check_sizes
from phalanx.shard.models.blocks import Projection
from phalanx.shard.models.load import WeightReader
from phalanx.shard.models.mixers import RankShare
from phalanx.shard.weights.matrices import Indices, as_tensor
from phalanx.shard.weights.partition import scaled, split

Section = tuple[int, range]
"""A run of a tensor's rows: how many the model has, and those of them that this rank holds."""

FULL_ATTENTION, LINEAR_ATTENTION = "full_attention", "linear_attention"
_OLDER_KINDS = {"attention": FULL_ATTENTION, "mamba": LINEAR_ATTENTION}


def read_kinds(listed: Sequence[str], count: int, *others: str) -> list[str]:
    """Each layer's kind under transformers 5's name. A kind must be full attention or one of `others`."""
    kinds, known = [_OLDER_KINDS.get(kind, kind) for kind in listed], (FULL_ATTENTION, *others)
    if unknown := [kind for kind in kinds if kind not in known]:
        raise ConfigError(f"The layer type {unknown[0]!r} is not supported; this family has {', '.join(known)}.")
    if len(kinds) != count:
        raise ConfigError(f"The model's config.json has {len(kinds)} layer_types for {count} layers.")
    return kinds


def check_convolution(width: object) -> None:
    if not isinstance(width, int) or width < 2:
        raise ConfigError(f"The model's config.json gives {width!r} for its convolution's width; the least is 2.")


@dataclass(frozen=True)
class RecurrentHeads:
    """All the heads of one layer. A *group* is the value heads that share a query and a key.

    Ranks take nearly equal runs of value heads. Ranks that cut a group each compute that group's query and key.
    """

    count: int
    groups: int
    key_size: int
    value_size: int
    convolution_width: int

    def __post_init__(self) -> None:
        check_sizes(value_heads=self.count, key_heads=self.groups, key_size=self.key_size, value_size=self.value_size)
        check_convolution(self.convolution_width)
        if self.count % self.groups:
            raise ConfigError(f"The model's {self.count} recurrent heads do not divide among {self.groups} groups.")

    def shares(self, size: int) -> list[range]:
        """The value heads whose output each rank gives. Ranks that outnumber the heads give none."""
        return split(self.count, size)

    def held(self, share: RankShare) -> range:
        """A rank with no share repeats the last head, so that every rank runs the same ops."""
        return self.shares(share.size)[share.rank] or range(self.count - 1, self.count)

    def of_rank(self, share: RankShare) -> StateHeads:
        held = self.held(share)
        return StateHeads(len(held), held.start, self.count // self.groups, self.key_size, self.value_size)

    def sections(self, share: RankShare) -> tuple[Section, Section, Section]:
        """The keys or queries, the values or gates, and the numbers of which each head has one."""
        held = self.held(share)
        keys = self.groups * self.key_size, scaled(self.of_rank(share).groups, self.key_size)
        return keys, (self.count * self.value_size, scaled(held, self.value_size)), (self.count, held)

    def state_spec(self, share: RankShare) -> StateSpec:
        keys, values, _ = self.sections(share)
        return StateSpec(
            taps=self.convolution_width - 1,
            channels=2 * keys[0] + values[0],
            held_channels=tuple(placed([keys, keys, values])),
            heads=self.count,
            held_heads=self.held(share),
            head_shape=(self.key_size, self.value_size),
        )


def placed(sections: Sequence[Section]) -> list[range]:
    """Where this rank's rows are, in a tensor that has these sections one after another."""
    places, start = [], 0
    for rows, ours in sections:
        places.append(range(start + ours.start, start + ours.stop))
        start += rows
    return places


@dataclass(frozen=True)
class RecurrentReader:
    """Reads this rank's part of one mixer. Names follow `prefix`. What a kernel takes in float32 is never rounded."""

    reader: WeightReader
    prefix: str

    def vector(self, name: str, length: int, ours: Indices) -> Tensor:
        matrices = self.reader.slicer.matrices
        return matrices.keep_float(matrices.read_dense(self.prefix + name, (length,), ours))

    def rates(self, count: int, ours: range) -> Tensor:
        """exp(A_log). It is taken of all heads, since torch's last bit can depend on an element's place in a vector."""
        logs = self.reader.checkpoint.read(f"{self.prefix}A_log", (count,))
        return self.reader.slicer.matrices.keep_float(logs.double().exp()[ours.start : ours.stop])

    def convolution(self, name: str, width: int, channels: int, ours: Sequence[range], has_bias: bool) -> Convolution:
        matrices, rows = self.reader.slicer.matrices, torch.cat([as_tensor(part) for part in ours])
        weight = matrices.read_dense(f"{self.prefix}{name}.weight", (channels, 1, width), rows)
        bias = self.vector(f"{name}.bias", channels, rows) if has_bias else None
        return Convolution(matrices.keep_float(weight[:, 0].T), bias)

    def out(self, shares: Sequence[range], held: range, has_bias: bool) -> Projection:
        """`shares` are the inputs that each rank gives. This rank computes `held`, even if its share is empty."""
        return self.reader.out_projection(f"{self.prefix}out_proj", list(map(len, shares)), [held], has_bias)

    def out_of_heads(self, heads: RecurrentHeads, has_bias: bool) -> Projection:
        share, size = self.reader.share, heads.value_size
        shares = [scaled(part, size) for part in heads.shares(share.size)]
        return self.out(shares, scaled(heads.held(share), size), has_bias)
