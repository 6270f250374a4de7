"""Reads one expert of tensors that hold all of a layer's."""

from collections.abc import Collection

import torch
from torch import Tensor

from phalanx.shard.weights.checkpoint import Checkpoint


class OneExpert(Checkpoint):
    """Such a tensor may be a parameter and not a module, so that `down_proj.bias` is stored as `down_proj_bias`."""

    def __init__(self, whole: Checkpoint, expert: int, count: int, transposed: bool = False) -> None:
        """`transposed` says that weights, and the scales of their blocks, are stored as [experts, inputs, outputs]."""
        self.is_dummy = whole.is_dummy
        self._whole, self._expert, self._count, self._transposed = whole, expert, count, transposed

    def has(self, name: str) -> bool:
        return self._whole.has(self._stored(name))

    def layout(self, name: str) -> Tensor:
        layout = self._whole.layout(self._stored(name))
        layout = layout if self._is_shared(name) else layout[0]
        return layout.T if self._is_transposed(name, layout.dim()) else layout

    def read(self, name: str, shape: tuple[int, ...], *ranges: range, dtypes: Collection[torch.dtype] = ()) -> Tensor:
        if self._is_shared(name):
            return self._whole.read(self._stored(name), shape, *ranges, dtypes=dtypes)
        ours = range(self._expert, self._expert + 1)
        if not self._is_transposed(name, len(shape)):
            return self._whole.read(self._stored(name), (self._count, *shape), ours, *ranges, dtypes=dtypes)[0]
        rows, columns = *ranges, *map(range, shape[len(ranges) :])
        stored = self._whole.read(self._stored(name), (self._count, *shape[::-1]), ours, columns, rows, dtypes=dtypes)
        return stored[0].T

    def _is_shared(self, name: str) -> bool:
        """ModelOpt may give all of the experts one scale."""
        return "scale" in name.rpartition(".")[2] and self._whole.layout(self._stored(name)).shape in ((), (1,))

    def _is_transposed(self, name: str, dimensions: int) -> bool:
        """MXFP4's blocks and scales have the outputs first in any case."""
        return self._transposed and dimensions == 2 and name.rpartition(".")[2].startswith("weight")

    def _stored(self, name: str) -> str:
        module, _, part = name.rpartition(".")
        found = filter(self._whole.has, (name, f"{module}_{part}"))
        return next(found, module + f"_{part}".removeprefix("_weight"))
