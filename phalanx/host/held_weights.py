"""Keeps each rank's finished weights alive while no worker has them.

A *set* is the descriptors of one rank's weights. It waits in the queue of a *slot*, a pair of sockets, where a worker
reads it without taking it out. A rank has two slots, because old and new weights serve together after an update.
Shards' services, and the scheduler of `phalanx serve`, hold only the slots. So all holders have the same sets, a set
that is dropped is gone even from a holder that is frozen, and the kernel frees every set when the last holder ends.
"""

import array
import asyncio
import contextlib
import errno
import functools
import os
import resource
import socket
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, Self

from phalanx.host.descriptors import allow_more_files
from phalanx.host.handover import FDS_AT_ONCE, Handover
from phalanx.host.logs import log

_MOST_QUEUED_FILES = 8192
"""Linux lets a process send descriptors only while its user has fewer queued than the process may open."""
_LONGEST_NAME_BYTES = 1024
_SLOTS_OF_A_RANK = 2


class _Slot(NamedTuple):
    """Its one message is a set's name, with a socket for each batch of descriptors. So a set appears all at once."""

    inlet: socket.socket
    outlet: socket.socket

    @classmethod
    def new(cls) -> Self:
        return cls(*socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))

    @property
    def name(self) -> bytes:
        """Empty if there is no set."""
        try:
            return self.outlet.recv(_LONGEST_NAME_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return b""

    def put(self, name: bytes, fds: Sequence[int]) -> None:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds)
        self.inlet.sendmsg([name], [rights], socket.MSG_DONTWAIT)

    def empty(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.outlet.recv(1, socket.MSG_DONTWAIT):
                pass

    def close(self) -> None:
        self.inlet.close()
        self.outlet.close()


def numbered(name: str, number: int) -> str:
    """The name of a slice's set after an update. The set that a server starts with has the number 0."""
    return f"{name}#{number}" if number else name


def fetch(held_key: bytes, rank: int, name: str) -> list[int] | None:
    """New descriptors of the rank's set, which the caller must close. None unless a set of that name is held."""
    with contextlib.suppress(OSError), _borrowed(held_key) as slots, contextlib.ExitStack() as batches:
        if not (slot := next((slot for slot in _of_rank(slots, rank) if slot.name == name.encode()), None)):
            return None
        found, sockets = _peek(slot.outlet, batches)
        if found == name.encode():
            with contextlib.ExitStack() as cleanup:
                fds = []
                for fd in sockets:
                    with socket.socket(fileno=os.dup(fd)) as batch:
                        fds += _peek(batch, cleanup)[1]
                cleanup.pop_all()
            return fds
    return None


def commit(held_key: bytes, rank: int, name: str, fds: Sequence[int]) -> None:
    """Replaces the rank's set of the same number, or its older set if it has two others.

    The caller's descriptors stay open. Raises OSError if the set cannot be held.
    """
    with _borrowed(held_key) as slots, contextlib.ExitStack() as cleanup:
        if not (own := _of_rank(slots, rank)):
            raise OSError(errno.ENOENT, "no service of this machine holds weights for this rank")
        number = _number(name.encode())
        slot = min(own, key=lambda each: (_number(each.name) != number, _number(each.name)))
        slot.empty()
        sets = len(slots) // _SLOTS_OF_A_RANK * (1 + any(each.name for each in own))
        # The other half is left for handing over the mirror, the pin and the collectives' buffers.
        if (needed := 2 * sets * len(fds)) > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            raise OSError(errno.EMFILE, f"holding weights needs a limit of {needed} open files; raise `ulimit -n`")
        batches = []
        for start in range(0, len(fds), FDS_AT_ONCE):
            batch = cleanup.enter_context(contextlib.closing(_Slot.new()))
            batch.put(b"batch", fds[start : start + FDS_AT_ONCE])
            batches.append(batch.outlet.fileno())
        slot.put(name.encode(), batches)


def drop(held_key: bytes, rank: int, gpu: str = "", spared: Collection[str] = ()) -> None:
    """Drops the rank's sets, except those with `spared` names. A set is freed once no worker has it open or mapped.

    A GPU that changes its rank needs the room, so any set whose name starts with "`gpu`/" is dropped too.
    """

    def is_dropped(owner: int, name: bytes) -> bool:
        return (owner == rank or bool(gpu and name.startswith(f"{gpu}/".encode()))) and name.decode() not in spared

    _drop_if(held_key, is_dropped)


def drop_one(held_key: bytes, rank: int, name: str) -> None:
    _drop_if(held_key, lambda owner, held: (owner, held) == (rank, name.encode()))


def drop_older(held_key: bytes, number: int) -> None:
    """Drops every rank's sets with lower numbers."""
    _drop_if(held_key, lambda _, name: _number(name) < number)


def drop_all(held_key: bytes) -> None:
    _drop_if(held_key, lambda *_: True)


def keep_only(held_key: bytes, ranks: Collection[int]) -> None:
    """Drops the sets of ranks that the group has lost, or that now run elsewhere. With no `ranks` it drops nothing."""
    if ranks:
        _drop_if(held_key, lambda rank, _: rank not in ranks)


class WeightsHolder:
    """Each run of a scheduler has its own key and slots, so no server can disturb the sets of another."""

    def __init__(self) -> None:
        self._slots: list[_Slot] = []
        self.is_settled = asyncio.Event()
        """Set while workers can fetch, under the latest key, all that this holder had."""

    async def hold(self, key: bytes, ranks: int) -> None:
        """Hands out the key's slots until it is cancelled. The sets of the key before fill those that are empty."""
        _allow_queued_files()
        handover = _handover(key)
        try:
            listener, slots = await handover.create_or_join(
                lambda: [_Slot.new() for _ in range(ranks * _SLOTS_OF_A_RANK)], lambda _, fds: _as_slots(fds)
            )
        except OSError as error:
            log.warning(f"Cannot hold weights: {error.strerror}")
            return
        with listener:
            for old, new in zip(self._slots, slots, strict=False):
                _inherit(old, new)
            self.let_go()
            self._slots = slots
            self.is_settled.set()
            try:
                await handover.hand_out(listener, b"", [end.fileno() for slot in slots for end in slot])
            finally:
                self.is_settled.clear()

    def let_go(self) -> None:
        """Cancel `hold` first."""
        slots, self._slots = self._slots, []
        if slots:
            # The last holder's close frees every page, which can take longer than a heartbeat may be late.
            threading.Thread(target=_close_all, args=(slots,), name="weights", daemon=True).start()


def _handover(key: bytes) -> Handover:
    """A shard with no secret takes a key from any local user, who must not get the sets of the run before with it."""
    return Handover(f"held-{os.geteuid()}", key, os.geteuid())


def _of_rank(slots: list[_Slot], rank: int) -> list[_Slot]:
    return slots[rank * _SLOTS_OF_A_RANK : (rank + 1) * _SLOTS_OF_A_RANK]


def _number(name: bytes) -> int:
    """-1 for the name of an empty slot."""
    return int(name.partition(b"#")[2] or 0) if name else -1


def _drop_if(held_key: bytes, is_dropped: Callable[[int, bytes], bool]) -> None:
    """`is_dropped` gets each set's rank and name."""
    with _borrowed(held_key) as slots:
        for index, slot in enumerate(slots):
            if (name := slot.name) and is_dropped(index // _SLOTS_OF_A_RANK, name):
                slot.empty()


def _inherit(old: _Slot, new: _Slot) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        if not new.name:
            new.put(*_peek(old.outlet, cleanup))


@contextlib.contextmanager
def _borrowed(key: bytes) -> Iterator[list[_Slot]]:
    """No slots, if there is no holder. A worker must not keep them, or the sets would outlive their holders."""
    _allow_queued_files()
    slots = _as_slots(_handover(key).borrow() or [])
    try:
        yield slots
    finally:
        _close_all(slots)


def _peek(outlet: socket.socket, cleanup: contextlib.ExitStack) -> tuple[bytes, list[int]]:
    """The first message, and copies of its descriptors, which `cleanup` closes. Raises OSError if there is none."""
    fds, how = array.array("i"), socket.MSG_PEEK | socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
    message, extras, flags, _ = outlet.recvmsg(_LONGEST_NAME_BYTES, socket.CMSG_LEN(FDS_AT_ONCE * fds.itemsize), how)
    for _, _, data in extras:
        fds.frombytes(data)
    for fd in fds:
        cleanup.callback(os.close, fd)
    if flags & socket.MSG_CTRUNC:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return message, list(fds)


def _as_slots(fds: Sequence[int]) -> list[_Slot]:
    ends = [socket.socket(fileno=fd) for fd in fds]
    return list(map(_Slot, ends[::2], ends[1::2]))


def _close_all(slots: Sequence[_Slot]) -> None:
    for slot in slots:
        slot.close()


@functools.cache
def _allow_queued_files() -> None:
    allow_more_files(_MOST_QUEUED_FILES)
