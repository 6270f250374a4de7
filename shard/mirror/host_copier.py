"""Copies between a cache in host memory and the mirror. A step is in the mirror before it is answered."""

import functools
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress

import torch
from torch import Tensor

from phalanx.errors import first_line
from phalanx.host.logs import log
from phalanx.host.resources import available_cores
from phalanx.host.threads import share_out
from phalanx.kernels.ops import Ops
from phalanx.protos import BLOCK_SIZE
from phalanx.shard.cache.state_store import StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.device.staging import Destination
from phalanx.shard.mirror import files
from phalanx.shard.mirror.files import MirrorFiles, Transfer
from phalanx.shard.mirror.ledger import SlotDigests
from phalanx.shard.mirror.row_buffer import RowBuffer
from phalanx.shard.mirror.state_files import StateFiles, StatePart

_MOST_THREADS = 4
"""A restore holds the GIL for about a quarter of its time, so more threads would only wait for it."""
_BYTES_FOR_A_THREAD = 16 << 20
"""Less than this is restored too quickly to pay for another thread and its buffer."""
_THREAD_PIECE_BYTES = 3 << 20
"""Threads hand the GIL over for each system call, so their pieces are larger than those of one thread alone."""

_Piece = tuple[int, Sequence[int], Sequence[int]]
"""A shape, some slots or blocks, and their places or pages."""
_Restorer = Callable[[int, Sequence[int], Sequence[int]], RowBuffer]


class CopyBuffer:
    """Room on the device for the rows of some whole blocks, and for the slots or blocks that they belong to."""

    def __init__(self, ops: Ops, slot_bytes: int, wanted_bytes: int) -> None:
        self.slots = max(1, wanted_bytes // (slot_bytes * BLOCK_SIZE)) * BLOCK_SIZE
        self.rows = torch.empty(self.slots * slot_bytes, dtype=torch.uint8, device=ops.device)
        self.indices = Destination(self.slots, ops.device)
        self._views: dict[tuple[int, int, int], tuple[Tensor, Sequence[Tensor]]] = {}

    def set_indices(self, indices: Sequence[int]) -> None:
        """Only on a CPU."""
        assert self.indices.host is not None
        self.indices.host[: len(indices)] = array("i", indices)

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
        self._rows: list[RowBuffer] = []
        """`_bytes` as rows of each shape."""
        self.digests = SlotDigests(0)
        """Of each slot, from when it was last saved or restored. They last from one epoch to the next."""
        self.look_blocks = self._piece.slots // BLOCK_SIZE
        """The most blocks that one `look` can read."""

    def open(self, mirror: MirrorFiles, cache: CacheStore, between: Callable[[], None]) -> None:
        """`between` is called throughout a restore, and raises to end it."""
        self._files, self._cache, self._between = mirror, cache, between
        self._mirrored_step, self._unmirrored = 0, []
        self._rows = row_buffers(self._bytes, cache)
        if self.digests.blocks != (blocks := len(cache.tensors[0])):
            self.digests = SlotDigests(blocks)

    def open_states(self, mirror: StateFiles, states: StateStore) -> None:
        """Follows `open`, for a model with recurrent layers."""
        self._state_files, self._states = mirror, states.tensors

    def close(self) -> None:
        """Returns once the copier will write no more."""
        self._cache, self._states, self._between = None, [], lambda: None

    def restore(self, blocks: Sequence[int], pages: Sequence[int], shapes: Sequence[int] = ()) -> dict[int, int]:
        """The other ranks wait for a restore, so a large one takes their cores too."""
        first_failed: dict[int, int] = {}

        def restore(restorer: _Restorer, piece: _Piece) -> None:
            self._between()
            (shape, some_blocks, _), places = piece, _whole(piece[2])
            digests, failed = restorer(shape, some_blocks, places).check(places)
            self.digests.queued.append((_whole(some_blocks), digests))
            for index in sorted(failed):
                first_failed.setdefault(some_blocks[index // BLOCK_SIZE], index % BLOCK_SIZE)

        restorers: list[_Restorer] = [self._restore_piece]
        slots = self._piece.slots
        if (threads := self._threads_for(len(blocks))) > 1:
            buffers = [CopyBuffer(self._ops, self._slot_bytes, _THREAD_PIECE_BYTES) for _ in range(threads)]
            restorers, slots = list(map(self._restorer, buffers)), buffers[0].slots
        pieces = list(pieces_of(blocks, pages, shapes, slots // BLOCK_SIZE))
        share_out(pieces, [functools.partial(restore, each) for each in restorers], "mirror-restore")
        return first_failed

    def restore_states(self, states: Sequence[int], pages: Sequence[int]) -> list[int]:
        self.will_overwrite(states)
        damaged = set()
        for state, page in zip(states, pages, strict=True):
            self._between()
            if not self._restore_state(state, page):
                damaged.add(page)
        return sorted(damaged)

    def look(self, shape: int, slots: Sequence[int]) -> Callable[[], list[int] | None]:
        """Reads slots as the steps launched so far leave them. The call returns their rows' digests once it can."""
        assert self._cache
        self._piece.set_indices(slots)
        self._piece.read(self._cache, shape, len(slots))
        digests = self._rows[shape].digests(len(slots))
        return lambda: digests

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

    def collapse(self, pages: range) -> Iterator[bool]:
        """See `MirrorFiles.collapse`."""
        return self._files.collapse(pages)

    def progress(self) -> tuple[int, list[int]]:
        # The step number is read before the list, because another thread may be advancing them.
        mirrored_step, unmirrored = self._mirrored_step, self._unmirrored[:]
        del self._unmirrored[: len(unmirrored)]
        return mirrored_step, unmirrored

    def stragglers(self) -> list[int]:
        return self._files.stragglers()

    def _restore_piece(self, shape: int, blocks: Sequence[int], places: Sequence[int]) -> RowBuffer:
        """Returns the rows as they were read."""
        return self._restore_through(self._piece, self._rows, shape, blocks, places)

    def _threads_for(self, blocks: int) -> int:
        wanted = min(blocks * BLOCK_SIZE * self._slot_bytes // _BYTES_FOR_A_THREAD, _MOST_THREADS)
        return min(wanted, available_cores()) if wanted > 1 and self._ops.device.type == "cpu" else 1

    def _restorer(self, buffer: CopyBuffer) -> _Restorer:
        """Like `_restore_piece`, through another buffer."""
        assert self._cache
        return functools.partial(self._restore_through, buffer, row_buffers(buffer.rows.numpy().data, self._cache))

    def _restore_through(
        self, buffer: CopyBuffer, rows: Sequence[RowBuffer], shape: int, blocks: Sequence[int], places: Sequence[int]
    ) -> RowBuffer:
        assert self._cache
        files.read(self._files.transfers(rows[shape], places))
        buffer.set_indices(blocks)
        buffer.write(self._cache, shape, len(blocks))
        return rows[shape]

    def _save_slots(self, slots: Sequence[int], places: Sequence[int], shapes: Sequence[int]) -> None:
        for piece in pieces_of(slots, places, shapes, self._piece.slots):
            self._save_piece(*piece)

    def _save_piece(self, shape: int, slots: Sequence[int], places: Sequence[int]) -> None:
        assert self._cache
        self._piece.set_indices(slots)
        self._piece.read(self._cache, shape, len(slots))
        files.write(self._seal(self._rows[shape], slots, places))

    def _seal(self, rows: RowBuffer, slots: Sequence[int], places: Sequence[int]) -> list[Transfer]:
        self.digests.queued.append((slots, rows.seal(places)))
        return self._files.transfers(rows, places)

    def _restore_state(self, state: int, page: int) -> bool:
        """Returns whether the page passes. Each part is checked while it is still in the processor's cache."""
        passes = True
        for part in self._state_parts(state):
            transfers, finish = self._state_files.to_read(page, part)
            files.read(transfers)
            passes &= finish()
        return passes

    def _save_state(self, state: int, page: int) -> None:
        for part in self._state_parts(state):
            files.write(self._state_files.to_write(page, part))

    def _state_parts(self, state: int) -> Iterator[StatePart]:
        for index, tensor in enumerate(self._states):
            yield StatePart(index, tensor.numpy()[state].view("u1").data)

    def _give_up(self, step: int, reason: str) -> None:
        self._unmirrored.append(step)
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"A step was not copied to the KV mirror ({reason}); its blocks will be copied again later")


def _whole(blocks: Iterable[int]) -> list[int]:
    """All slots of these blocks, or all places of these pages."""
    return [block * BLOCK_SIZE + offset for block in blocks for offset in range(BLOCK_SIZE)]


def row_buffers(data: memoryview, cache: CacheStore) -> list[RowBuffer]:
    return [RowBuffer(data, shape, number) for number, shape in enumerate(cache.plan.shapes)]


def pieces_of(ours: Sequence[int], theirs: Sequence[int], shapes: Sequence[int], most: int) -> Iterator[_Piece]:
    """Cuts slots and their places, or blocks and their pages, into pieces that each have one shape."""
    for shape in set(shapes) or (0,):
        inside, outside = ours, theirs
        if shapes:
            chosen = [each == shape for each in shapes]
            inside, outside = list(compress(ours, chosen)), list(compress(theirs, chosen))
        for start in range(0, len(inside), most):
            yield shape, inside[start : start + most], outside[start : start + most]
