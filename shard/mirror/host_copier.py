"""Copies between a cache in host memory and the mirror. A step is in the mirror before it is answered."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress

import torch
from torch import Tensor

from phalanx.errors import first_line
from phalanx.host.logs import log
from phalanx.kernels.ops import Ops
from phalanx.protos import BLOCK_SIZE
from phalanx.shard.cache.state_store import StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.device.staging import Destination
from phalanx.shard.mirror import files, state_files
from phalanx.shard.mirror.files import MirrorFiles, Transfer
from phalanx.shard.mirror.state_files import StateFiles


class CopyBuffer:
    """Room on the device for the rows of some whole blocks, and for the slots or blocks that they belong to."""

    def __init__(self, ops: Ops, slot_bytes: int, wanted_bytes: int) -> None:
        self.slots = max(1, wanted_bytes // (slot_bytes * BLOCK_SIZE)) * BLOCK_SIZE
        self.rows = torch.empty(self.slots * slot_bytes, dtype=torch.uint8, device=ops.device)
        self.indices = Destination(self.slots, ops.device)
        self._views: dict[tuple[int, int, int], tuple[Tensor, Sequence[Tensor]]] = {}

    def read(self, cache: CacheStore, shape: int, slots: int) -> None:
        """Takes the rows of the first slots in `indices`."""
        cache.rows[shape].read(*self._views_of(cache, shape, slots, slots))

    def write(self, cache: CacheStore, shape: int, blocks: int) -> None:
        """Fills the first blocks in `indices`."""
        cache.rows[shape].write(*self._views_of(cache, shape, blocks, blocks * BLOCK_SIZE))

    def _views_of(self, cache: CacheStore, shape: int, indices: int, slots: int) -> tuple[Tensor, Sequence[Tensor]]:
        """Views of the indices and of the rows. They are kept, because making them costs more than a decode's copy."""
        if (found := self._views.get(key := (shape, indices, slots))) is None:
            found = self._views[key] = self.indices.tensor[:indices], cache.rows[shape].views(self.rows, slots)
        return found


class HostCopier:
    """The copier's buffers last as long as the runner. `open` and `close` enclose an epoch."""

    piece_bytes = 512 << 10
    """Small enough that rows are still in the processor's cache when they are written to the mirror."""

    def __init__(self, ops: Ops, slot_bytes: int) -> None:
        self._ops = ops
        self._slot_bytes = slot_bytes
        self._piece = CopyBuffer(ops, slot_bytes, self.piece_bytes)
        self._files: MirrorFiles
        self._cache: CacheStore | None = None
        self._state_files: StateFiles
        self._states: list[Tensor] = []
        """`StateStore.tensors`."""
        self._between: Callable[[], None] = lambda: None
        self._mirrored_step = 0
        self._unmirrored: list[int] = []
        self._has_warned = False
        self._bytes = self._piece.rows.numpy().data if ops.device.type == "cpu" else memoryview(b"")

    def open(self, mirror: MirrorFiles, cache: CacheStore, between: Callable[[], None]) -> None:
        """`between` is called throughout a restore, and raises to end it."""
        self._files, self._cache, self._between = mirror, cache, between
        self._mirrored_step, self._unmirrored = 0, []

    def open_states(self, mirror: StateFiles, states: StateStore) -> None:
        """Follows `open`, for a model with recurrent layers."""
        self._state_files, self._states = mirror, states.tensors

    def close(self) -> None:
        """Returns once the copier will write no more."""
        self._cache, self._states, self._between = None, [], lambda: None

    def restore(self, blocks: Sequence[int], pages: Sequence[int], shapes: Sequence[int] = ()) -> None:
        for shape, some_blocks, their_pages in pieces_of(blocks, pages, shapes, self._piece.slots // BLOCK_SIZE):
            self._between()
            places = [page * BLOCK_SIZE + n for page in their_pages for n in range(BLOCK_SIZE)]
            self._restore_piece(shape, some_blocks, places)

    def restore_states(self, states: Sequence[int], pages: Sequence[int]) -> None:
        self.will_overwrite(states)
        for state, page in zip(states, pages, strict=True):
            self._between()
            self._restore_state(state, page)

    def will_overwrite(self, states: Iterable[int]) -> None:
        """Called before these states change. This copier has no save that could still be waiting for them."""

    def save(
        self,
        step: int,
        slots: Sequence[int],
        places: Sequence[int],
        states: Mapping[int, int] | None = None,
        shapes: Sequence[int] = (),
    ) -> None:
        try:
            self._save_slots(slots, places, shapes)
            for state, page in states.items() if states else ():
                self._save_state(state, page)
        except OSError as error:
            self._give_up(step, first_line(error))
        self._mirrored_step = step

    def progress(self) -> tuple[int, list[int]]:
        # The step number is read before the list, because another thread may be advancing them.
        mirrored_step, unmirrored = self._mirrored_step, self._unmirrored[:]
        del self._unmirrored[: len(unmirrored)]
        return mirrored_step, unmirrored

    def stragglers(self) -> list[int]:
        return self._files.stragglers()

    def _restore_piece(self, shape: int, blocks: Sequence[int], places: Sequence[int]) -> None:
        assert self._cache
        files.read(self._files.transfers(self._bytes, places, shape))
        self._set_indices(blocks)
        self._piece.write(self._cache, shape, len(blocks))

    def _save_slots(self, slots: Sequence[int], places: Sequence[int], shapes: Sequence[int]) -> None:
        for piece in pieces_of(slots, places, shapes, self._piece.slots):
            self._save_piece(*piece)

    def _save_piece(self, shape: int, slots: Sequence[int], places: Sequence[int]) -> None:
        assert self._cache
        self._set_indices(slots)
        self._piece.read(self._cache, shape, len(slots))
        files.write(self._files.transfers(self._bytes, places, shape))

    def _restore_state(self, state: int, page: int) -> None:
        state_files.read(self._state_transfers(state, page))

    def _save_state(self, state: int, page: int) -> None:
        files.write(self._state_transfers(state, page))

    def _state_transfers(self, state: int, page: int) -> Iterator[Transfer]:
        """A state has the page's layout within each extent, so no buffer is needed."""
        for index, tensor in enumerate(self._states):
            yield from self._state_files.transfers(page, index, tensor.numpy()[state].view("u1").data)

    def _set_indices(self, indices: Sequence[int]) -> None:
        assert self._piece.indices.host is not None
        self._piece.indices.host[: len(indices)] = indices

    def _give_up(self, step: int, reason: str) -> None:
        self._unmirrored.append(step)
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"A step was not copied to the KV mirror ({reason}); its blocks will be copied again later")


def pieces_of(
    ours: Sequence[int], theirs: Sequence[int], shapes: Sequence[int], most: int
) -> Iterator[tuple[int, Sequence[int], Sequence[int]]]:
    """Cuts slots and their places, or blocks and their pages, into pieces that each have one shape."""
    for shape in set(shapes) or (0,):
        inside, outside = ours, theirs
        if shapes:
            chosen = [each == shape for each in shapes]
            inside, outside = list(compress(ours, chosen)), list(compress(theirs, chosen))
        for start in range(0, len(inside), most):
            yield shape, inside[start : start + most], outside[start : start + most]
