"""Reads one expert of tensors that hold all of a layer's."""

from collections.abc import Collection

import torch
from torch import Tensor

from phalanx.shard.weights.checkpoint import Checkpoint


class OneExpert(Checkpoint):
    """Such a tensor may be a parameter and not a module, so that `down_proj.bias` is stored as `down_proj_bias`."""

    def __init__(self, whole: Checkpoint, expert: int, count: int) -> None:
        self.is_dummy = whole.is_dummy
        self._whole, self._expert, self._count = whole, expert, count

    def has(self, name: str) -> bool:
        return self._whole.has(self._stored(name))

    def layout(self, name: str) -> Tensor:
        return self._whole.layout(self._stored(name))[0]

    def read(self, name: str, shape: tuple[int, ...], *ranges: range, dtypes: Collection[torch.dtype] = ()) -> Tensor:
        ours = range(self._expert, self._expert + 1)
        return self._whole.read(self._stored(name), (self._count, *shape), ours, *ranges, dtypes=dtypes)[0]

    def _stored(self, name: str) -> str:
        module, _, part = name.rpartition(".")
        return name if self._whole.has(name) else module + f"_{part}".removeprefix("_weight")
