"""Copies between a GPU's cache and the mirror. A step never waits for a copy out: a thread makes it later.

By then a later step may have overwritten the slot. That is harmless. Either that step wrote the same token again, or
the block has a new owner, whose own rows follow in order. A state that is overwritten is lost, so the step that was to
save it is reported as not copied.
"""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.errors import first_line
from phalanx.kernels.ops import Ops
from phalanx.protos import BLOCK_SIZE
from phalanx.shard.cache.state_spec import VALUE_BYTES
from phalanx.shard.cache.state_store import StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.mirror import files
from phalanx.shard.mirror.files import MirrorFiles, Transfer
from phalanx.shard.mirror.host_copier import CopyBuffer, HostCopier, pieces_of, row_buffers
from phalanx.shard.mirror.row_buffer import RowBuffer
from phalanx.shard.mirror.state_files import StateFiles, StatePart

_POLL_S = 0.0005
_THREADS = 4
"""One thread copies a few gigabytes a second, which is less than the bus does."""
_LOOK_BYTES = 4 << 20
"""A look runs between two steps, and this takes the bus a fifth of a millisecond."""
_STEPS_BEHIND = 8
"""How far the thread may lag, in steps of the largest size. Beyond that, steps are left out until it catches up."""


class _Closed(Exception):
    pass


class _Save(NamedTuple):
    step: int
    slots: Sequence[int]
    places: Sequence[int]
    shapes: Sequence[int]
    states: Mapping[int, int]
    cost: int
    """In slots."""
    computed: torch.cuda.Event


class _Part(NamedTuple):
    """Some values of a state in one of `StateStore.tensors`, and where they start in a pinned buffer."""

    tensor: int
    values: slice
    at: int


class _Pinned:
    """Pinned host memory of the size of a `CopyBuffer`. It can be reused once the device has passed `copied`."""

    def __init__(self, piece: CopyBuffer) -> None:
        self.rows = torch.empty_like(piece.rows, device="cpu", pin_memory=piece.rows.is_cuda)
        self.indices = torch.empty_like(piece.indices.tensor, device="cpu", pin_memory=piece.rows.is_cuda)
        self.bytes = self.rows.numpy().data
        self.by_shape: list[RowBuffer] = []
        """`bytes` as rows of each shape."""
        self.copied = torch.cuda.Event()

    def values(self, part: _Part) -> Tensor:
        return self.rows.view(torch.float32)[part.at : part.at + part.values.stop - part.values.start]

    def on_host(self, part: _Part) -> StatePart:
        return StatePart(part.tensor, self.values(part).numpy().view("u1").data, part.values.start * VALUE_BYTES)

    def download(self, piece: CopyBuffer, cache: CacheStore, shape: int, slots: Sequence[int]) -> None:
        """Has the current stream fill this with the rows of these slots."""
        size = len(slots) * cache.plan.shapes[shape].slot_bytes
        self.upload_indices(slots, piece)
        piece.read(cache, shape, len(slots))
        self.rows[:size].copy_(piece.rows[:size], non_blocking=True)
        self.copied.record()

    def upload_indices(self, indices: Sequence[int], piece: CopyBuffer) -> None:
        self.indices.numpy()[: len(indices)] = indices
        piece.indices.tensor.copy_(self.indices, non_blocking=True)


_Download = tuple[_Pinned, Callable[[], list[Transfer]]]
"""A buffer that the device has been told to fill, and a call that then takes its checksums and says where it goes."""


class DeviceCopier(HostCopier):
    piece_bytes = 32 << 20

    def __init__(self, ops: Ops, slot_bytes: int, max_step_slots: int) -> None:
        super().__init__(ops, slot_bytes)
        self._outward = [_Pinned(self._piece) for _ in range(2)]
        self._restored = CopyBuffer(ops, slot_bytes, self.piece_bytes)
        self._inward = [_Pinned(self._restored) for _ in range(2)]
        self._looked_at = CopyBuffer(ops, slot_bytes, min(_LOOK_BYTES, self.piece_bytes))
        self._look, self.look_blocks = _Pinned(self._looked_at), self._looked_at.slots // BLOCK_SIZE
        self._stream = torch.cuda.Stream(ops.device)
        self._helpers = ThreadPoolExecutor(_THREADS, "mirror-copy")
        self._max_step_slots = max_step_slots
        self._queued = self._copied = 0
        """Counts of slots. Only one thread changes each count, so they need no lock."""
        self._saves: queue.SimpleQueue[_Save | None] = queue.SimpleQueue()
        self._state_pieces: list[list[_Part]] = []
        self._state_slots = 0
        """A state's size, in slots."""
        self._unsaved: dict[int, set[int]] = {}
        """For each step that waits to save states, those of them that have not been overwritten since."""
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def open(self, mirror: MirrorFiles, cache: CacheStore, between: Callable[[], None]) -> None:
        super().open(mirror, cache, between)
        for pinned in (*self._outward, *self._inward, self._look):
            pinned.by_shape = row_buffers(pinned.bytes, cache)
        self._saves, self._queued, self._copied = queue.SimpleQueue(), 0, 0
        self._unsaved = {}
        self._closing.clear()
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
        self._thread.start()

    def open_states(self, mirror: StateFiles, states: StateStore) -> None:
        super().open_states(mirror, states)
        sizes = [tensor.shape[1] for tensor in states.tensors]
        # A checksum covers a whole head, or all of a channel's taps.
        units = list(sizes)
        units[1::2] = [spec.head_bytes // VALUE_BYTES for spec in states.specs.values()]
        self._state_pieces = _cut(sizes, units, len(self._piece.rows) // VALUE_BYTES)
        self._state_slots = -(-sum(sizes) * VALUE_BYTES // self._slot_bytes)

    def close(self) -> None:
        self._closing.set()
        self._saves.put(None)
        if self._thread:
            self._thread.join()
        super().close()

    def will_overwrite(self, states: Iterable[int]) -> None:
        # A list, because the thread removes entries.
        if waiting := list(self._unsaved.values()):
            changed = set(states)
            for intact in waiting:
                intact.difference_update(intact & changed)

    def save(
        self,
        step: int,
        slots: Sequence[int],
        places: Sequence[int],
        states: Mapping[int, int] | None = None,
        shapes: Sequence[int] = (),
    ) -> None:
        states = dict(states or {})
        if self._queued - self._copied > _STEPS_BEHIND * self._max_step_slots:
            self._give_up(step, "the host cannot copy as fast as the GPU computes")
            slots, places, shapes, states = (), (), (), {}
        if states:
            self._unsaved[step] = set(states)
        (computed := torch.cuda.Event()).record()
        # Sequences that began together save their states in one step. That burst alone must not fill the backlog.
        self._queued += (cost := len(slots) + min(len(states) * self._state_slots, self._max_step_slots))
        self._saves.put(_Save(step, slots, places, shapes, states, cost, computed))

    def look(self, shape: int, slots: Sequence[int]) -> Callable[[], list[int] | None]:
        """On the compute stream, so later steps cannot change what it reads. One look may be under way at a time."""
        assert self._cache
        (pinned := self._look).download(self._looked_at, self._cache, shape, slots)
        return lambda: pinned.by_shape[shape].digests(len(slots)) if pinned.copied.query() else None

    def _work(self) -> None:
        # A new thread is on GPU 0. Leaving a stream would switch back there, and make a context of half a gigabyte.
        torch.cuda.set_device(self._ops.device)
        while (save := self._saves.get()) and not self._closing.is_set():
            try:
                with torch.cuda.stream(self._stream):
                    _wait(save.computed, self._check_open)
                    self._save_states(save)
                    self._save_slots(save.slots, save.places, save.shapes)
            except _Closed:
                return
            except (OSError, RuntimeError) as error:
                # If the device is broken, the compute thread finds that too, and reports it.
                self._give_up(save.step, first_line(error))
            self._unsaved.pop(save.step, None)
            self._mirrored_step = save.step
            self._copied += save.cost

    def _save_states(self, save: _Save) -> None:
        self._write_out(
            self._download_state(state, page, parts)
            for state, page in save.states.items()
            for parts in self._state_pieces
        )
        # Checked after the copies. A step that is announced later is also launched later, so it cannot have torn them.
        if len(self._unsaved.get(save.step, ())) < len(save.states):
            self._give_up(save.step, "a state changed before the host could copy it")

    def _save_slots(self, slots: Sequence[int], places: Sequence[int], shapes: Sequence[int]) -> None:
        self._write_out(self._download_slots(*piece) for piece in pieces_of(slots, places, shapes, self._piece.slots))

    def _write_out(self, downloads: Iterator[_Download]) -> None:
        """Taking a download starts it, so the device fills one buffer while the host writes the other."""
        current = next(downloads, None)
        while current:
            (pinned, seal), current = current, next(downloads, None)
            _wait(pinned.copied, self._check_open)
            self._share_out(files.write, seal())

    def _next_outward(self) -> _Pinned:
        self._outward.reverse()
        # An error or the end of an epoch may have left a download under way.
        _wait((pinned := self._outward[0]).copied, self._check_open)
        return pinned

    def _download_state(self, state: int, page: int, parts: Sequence[_Part]) -> _Download:
        pinned = self._next_outward()
        for part in parts:
            pinned.values(part).copy_(self._states[part.tensor][state, part.values], non_blocking=True)
        pinned.copied.record()
        return pinned, lambda: [
            each for part in parts for each in self._state_files.to_write(page, pinned.on_host(part))
        ]

    def _restore_state(self, state: int, page: int) -> bool:
        """Like `_restore_piece`, for each piece of the state."""
        passes = True
        for parts in self._state_pieces:
            self._inward.reverse()
            _wait((pinned := self._inward[0]).copied, self._between)
            reads = [self._state_files.to_read(page, pinned.on_host(part)) for part in parts]
            self._share_out(files.read, [each for transfers, _ in reads for each in transfers])
            for part, (_, finish) in zip(parts, reads, strict=True):
                passes &= finish()
                self._states[part.tensor][state, part.values].copy_(pinned.values(part), non_blocking=True)
            pinned.copied.record()
        return passes

    def _download_slots(self, shape: int, slots: Sequence[int], places: Sequence[int]) -> _Download:
        """One buffer on the device is enough, because the stream empties it before it gathers the next piece."""
        assert self._cache
        (pinned := self._next_outward()).download(self._piece, self._cache, shape, slots)
        return pinned, lambda: self._seal(pinned.by_shape[shape], slots, places)

    def _restore_piece(self, shape: int, blocks: Sequence[int], places: Sequence[int]) -> RowBuffer:
        """On the compute stream, ahead of the step. One pinned buffer is filled while the other is being uploaded."""
        assert self._cache
        self._inward.reverse()
        piece, pinned, size = self._restored, self._inward[0], len(places) * self._cache.plan.shapes[shape].slot_bytes
        _wait(pinned.copied, self._between)
        self._share_out(files.read, self._files.transfers(pinned.by_shape[shape], places))
        pinned.upload_indices(blocks, piece)
        piece.rows[:size].copy_(pinned.rows[:size], non_blocking=True)
        pinned.copied.record()
        piece.write(self._cache, shape, len(blocks))
        return pinned.by_shape[shape]

    def _share_out(self, move: Callable[[Sequence[Transfer]], None], transfers: list[Transfer]) -> None:
        each = -(-len(transfers) // _THREADS) or 1
        parts = [self._helpers.submit(move, transfers[at : at + each]) for at in range(0, len(transfers), each)]
        # Waiting for every part comes first, so that no thread still writes after an error is raised.
        for part in wait(parts).done:
            part.result()

    def _check_open(self) -> None:
        if self._closing.is_set():
            raise _Closed


def _cut(sizes: Sequence[int], units: Sequence[int], room: int) -> list[list[_Part]]:
    """Divides a state, which has so many values in each tensor, into pieces that fit a buffer of `room` values.

    Each tensor is cut only at multiples of its unit.
    """
    pieces: list[list[_Part]] = []
    used = room
    for tensor, (size, unit) in enumerate(zip(sizes, units, strict=True)):
        assert unit <= room, "A head of a state is larger than the copier's buffer"
        start = 0
        while start < size:
            if room - used < unit:
                pieces.append([])
                used = 0
            count = min(size - start, (room - used) // unit * unit)
            pieces[-1].append(_Part(tensor, slice(start, start + count), used))
            start, used = start + count, used + count
    return pieces


def _wait(event: torch.cuda.Event, check: Callable[[], None]) -> None:
    """Polls, because a stream that is stuck in a collective never reaches the event."""
    check()
    while not event.query():
        time.sleep(_POLL_S)
        check()
