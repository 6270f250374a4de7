"""Remembers how each packed weight was cut from a checkpoint's matrices, so that an adapter can be cut likewise."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from phalanx.kernels.low_rank import LowRankShape
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.weights.indices import Indices, as_tensor, simplified

Part = tuple[str, int, Indices]
"""A module, its outputs, and those that we want."""

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class AdapterTarget:
    """A weight that can take an adapter. `Weight.target` is its place in the decoder's list."""

    parts: Sequence[Part]
    """In the order of the weight's rows. A part has no rows on a rank that holds none of it."""
    inputs: int
    columns: Indices
    """The modules' inputs, and those that the weight has."""

    @classmethod
    def of(cls, parts: Iterable[Part], inputs: int, columns: Indices) -> "AdapterTarget":
        """Neighbouring parts of one module become one, since they share its A."""
        joined = [
            (name, outputs, simplified(torch.cat([as_tensor(rows if len(columns) else rows[:0]) for *_, rows in run])))
            for (name, outputs), run in itertools.groupby(parts, lambda part: part[:2])
        ]
        return cls(joined, inputs, columns)

    @property
    def shape(self) -> LowRankShape:
        return LowRankShape(len(self.columns), tuple(len(rows) for *_, rows in self.parts))


def describe_targets(targets: Iterable[AdapterTarget]) -> list[pb.Adaptable]:
    """The same on every rank."""
    layers: dict[tuple[str, int, int], set[int]] = {}
    for target in targets:
        for name, outputs, _ in target.parts:
            numbers = layers.setdefault((_LAYER.sub("*", name, 1), target.inputs, outputs), set())
            numbers.update(map(int, _LAYER.findall(name)[:1]))
    return [
        pb.Adaptable(name=name, layers=sorted(numbers), inputs=inputs, outputs=outputs)
        for (name, inputs, outputs), numbers in sorted(layers.items())
    ]
