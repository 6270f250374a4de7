"""Launches the one-shot kernels. All ranks must make the same calls, with the same sizes, on one stream each."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.kernels.cuda.compiler import SOURCE_DIR, SOURCES, build_cubin
from phalanx.kernels.cuda.driver import Argument, Context
from phalanx.kernels.cuda.peers import HEADER_BYTES, INBOX_BYTES, MAX_RANKS
from phalanx.kernels.cuda.peers.inboxes import Inboxes

_CHANNELS = 32
"""Thread blocks wait for their peers, so all must run at once. Every supported GPU holds this many."""
_VECTOR_BYTES, _WARP, _MOST_THREADS = 16, 32, 512
_ITEMS_PER_CHANNEL = 128
"""A message is spread this thinly while there are channels left, so that a thread has one item."""


@functools.cache
def load_kernels(index: int, dtype: torch.dtype) -> Context:
    """Cached, because a module stays loaded until the process ends."""
    gpu, context = torch.cuda.get_device_properties(index), Context(index)
    for name in "one_shot_reduce", "one_shot_gather":
        context.load(name, build_cubin(SOURCE_DIR / SOURCES[name], dtype, 10 * gpu.major + gpu.minor))
    return context


class OneShot:
    def __init__(self, context: Context, inboxes: Inboxes, rounds_each: bool) -> None:
        """With `rounds_each`, a sum has the bits of torch's additions in rank order."""
        self._context, self._inboxes, self._rounds_each = context, inboxes, rounds_each
        self._lane_bytes = (INBOX_BYTES - HEADER_BYTES) // (2 * _CHANNELS) >> (inboxes.ranks - 1).bit_length()
        self.most_bytes = _CHANNELS * self._lane_bytes
        """The most that a rank can give in one call."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """x is float32, or of the kernels' type. The result may be x itself."""
        x, is_wide = _aligned(x), x.dtype == torch.float32
        self._launch("one_shot_reduce", x.nbytes, _VECTOR_BYTES, x, x.numel(), int(is_wide), int(self._rounds_each))
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Rank r gives [T, widths[r]], and gets [T, sum(widths)]."""
        if x.shape[1] != widths[self._inboxes.rank]:
            raise ValueError(f"Rank {self._inboxes.rank} gave {x.shape[1]} columns to an all-gather of {widths}.")
        x, out, row_bytes = _aligned(x), x.new_empty(len(x), sum(widths)), [width * x.itemsize for width in widths]
        has_vectors = not any(size % _VECTOR_BYTES for size in row_bytes)
        item_bytes = _VECTOR_BYTES if has_vectors else 2
        items = [size // item_bytes for size in row_bytes] + [0] * (MAX_RANKS - len(widths))
        self._launch("one_shot_gather", len(x) * max(row_bytes), item_bytes, x, out, len(x), int(has_vectors), *items)
        return out

    def _launch(self, name: str, size_bytes: int, item_bytes: int, *arguments: Argument) -> None:
        if size_bytes > self.most_bytes:
            raise ValueError(f"A one-shot collective takes up to {self.most_bytes:,} bytes, and got {size_bytes:,}.")
        if not (items := -(-size_bytes // item_bytes)):
            return
        channels = min(-(-items // _ITEMS_PER_CHANNEL), _CHANNELS)
        share, boxes = -(-items // channels), self._inboxes
        threads = min(-(-share // _WARP) * _WARP, _MOST_THREADS)
        layout = boxes.address, INBOX_BYTES, HEADER_BYTES, self._lane_bytes, boxes.rank, boxes.ranks
        self._context.launch(name, (channels, 1), threads, *layout, boxes.aborted_address, share, *arguments)


def _aligned(x: Tensor) -> Tensor:
    x = x.contiguous()
    return x.clone() if x.data_ptr() % _VECTOR_BYTES else x
