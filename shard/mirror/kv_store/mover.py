"""Carries out the KV store's jobs over one connection."""

from collections.abc import Iterator, Mapping, Sequence

from phalanx.net.store_connection import Command, OversizedReplyError, StoreConnection, WrongType
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.mirror.kv_store.cipher import OVERHEAD_BYTES, ValueCipher
from phalanx.shard.mirror.kv_store.ticket import JobOverError, Ticket
from phalanx.shard.mirror.kv_store.values import BlockValues, Portion, RankPages, StateValues

EXPIRY_S = 24 * 3600
"""From a value's last use. It also lets a store evict that has a `volatile-*` policy."""

_FRAMING_BYTES = 64
"""More than the protocol adds to one field, and more than a field's name takes in a list."""

_Entries = Mapping[int, pb.StoreEntry]
"""By index in the job."""


def key_of(name: bytes) -> bytes:
    return b"phalanx:page:" + name.hex().encode()


class Mover:
    """For one thread. It marks each entry as soon as that is done, since the job may be answered at any moment."""

    def __init__(self, connection: StoreConnection, key: bytes, pages: RankPages) -> None:
        self._connection, self._key, self._turn = connection, key, pages.turn
        self._blocks = [BlockValues(pages.blocks, shape, number) for number, shape in enumerate(pages.shapes)]
        self._states = StateValues(pages.states, pages.state_specs) if pages.states else None

    def run(self, ticket: Ticket) -> None:
        """After an error it can be called again, for the entries that are left."""
        job, entries = ticket.job, {}
        has_pages = job.kind in (pb.StoreJob.KIND_FETCH, pb.StoreJob.KIND_WRITE)
        for index, entry in enumerate(job.entries):
            if has_pages and not entry.is_state and not self._turn.has(entry.page):
                ticket.done[index] = 1
            if not ticket.done[index]:
                entries[index] = entry
        match job.kind:
            case pb.StoreJob.KIND_LOOK:
                self._look(ticket, entries)
            case pb.StoreJob.KIND_DROP:
                self._delete(list(entries.values()))
                ticket.done[:] = b"\1" * len(ticket.done)
            case pb.StoreJob.KIND_FETCH:
                self._fetch(ticket, entries)
            case pb.StoreJob.KIND_WRITE:
                self._write(ticket, entries)

    def _look(self, ticket: Ticket, entries: _Entries) -> None:
        """Only a hint, since a value may lack some of its fields."""

        def words(entry: pb.StoreEntry) -> Sequence[bytes]:
            if entry.is_state:
                return b"EXISTS", key_of(entry.name)
            return b"HEXISTS", key_of(entry.name), self._blocks[entry.shape].last_field

        for index, reply in self._connection.ask(Command(index, words(entry)) for index, entry in entries.items()):
            ticket.done[index] = reply == 1

    def _fetch(self, ticket: Ticket, entries: _Entries) -> None:
        present, bad = self._list({index: entry for index, entry in entries.items() if entry.is_state})
        left: dict[int, int] = {}
        """For each entry that may still succeed, its portions that have not come."""

        def commands() -> Iterator[Command[tuple[int, Portion]]]:
            for index, entry in entries.items():
                portions = self._values(entry).portions(entry.page, present.get(index, ())) or ()
                left[index] = len(portions)
                for portion in portions:
                    most = sum(portion.sizes.values()) + len(portion.sizes) * (OVERHEAD_BYTES + _FRAMING_BYTES)
                    yield Command((index, portion), (b"HMGET", key_of(entry.name), *portion.sizes), reply_bytes=most)

        try:
            for (index, portion), reply in self._connection.ask(commands()):
                if index not in left:
                    continue
                if isinstance(reply, list) and None in reply:
                    del left[index]
                elif fields := self._decrypt(entries[index], portion, reply):
                    with ticket.pages():
                        portion.put(fields)
                    ticket.moved_bytes += sum(portion.sizes.values())
                    left[index] -= 1
                    ticket.done[index] = not left[index]
                else:
                    del left[index]
                    bad.append(index)
        except OversizedReplyError as error:
            # The connection is lost with the later entries, which are of little use without this one.
            assert isinstance(error.tag, tuple)
            bad.append(error.tag[0])
        except JobOverError:
            # A bad value must go even so, or no write would replace it.
            self._connection.close()
            self._reject(ticket, bad)
            raise
        self._reject(ticket, bad)
        self._connection.run(_renewal(entry) for index, entry in entries.items() if ticket.done[index])

    def _write(self, ticket: Ticket, entries: _Entries) -> None:
        present, bad = self._list(entries)
        self._reject(ticket, bad)

        def commands() -> Iterator[Command[int | None]]:
            for index, entry in entries.items():
                fields = present.get(index, set())
                portions = self._values(entry).portions(entry.page, fields)
                if portions is not None and all(portion.sizes.keys() <= fields for portion in portions):
                    yield Command(index, _renewal(entry))
                else:
                    yield from self._to_write(ticket, index, entry)

        for index, reply in self._connection.ask(commands()):
            if index is not None:
                ticket.done[index] = reply == 1

    def _to_write(self, ticket: Ticket, index: int, entry: pb.StoreEntry) -> Iterator[Command[int | None]]:
        """The last command has the entry's index, unless the page fails its checksums."""
        cipher, taken = self._cipher(entry), self._values(entry).take(entry.page)
        while True:
            with ticket.pages():
                fields = next(taken, {})
            if not fields:
                break
            words: list[bytes | memoryview] = [b"HSET", key_of(entry.name)]
            for field, data in fields.items():
                # Given a view, the client sends it without copying it first.
                words += field, memoryview(cipher.encrypt(field, data))
            ticket.moved_bytes += (size := sum(map(len, fields.values())))
            yield Command(None, words, sent_bytes=size)
            if entry.is_state:
                # A state that is left unfinished must expire too.
                yield Command(None, _renewal(entry))
        if fields is not None:
            yield Command(index, _renewal(entry))

    def _list(self, entries: _Entries) -> tuple[dict[int, set[bytes]], list[int]]:
        """The fields that each entry has, and the entries whose name holds something that no rank wrote."""
        present, bad = {}, []
        commands = (
            Command(index, (b"HKEYS", key_of(entry.name)), 0, self._values(entry).most_fields * _FRAMING_BYTES)
            for index, entry in entries.items()
        )
        try:
            for index, reply in self._connection.ask(commands):
                if isinstance(reply, list):
                    present[index] = {field for field in reply if isinstance(field, bytes)}
                elif reply is WrongType:
                    bad.append(index)
        except OversizedReplyError as error:
            assert isinstance(error.tag, int)
            bad.append(error.tag)
        return present, bad

    def _reject(self, ticket: Ticket, indices: Sequence[int]) -> None:
        ticket.rejected += len(indices)
        self._delete([ticket.job.entries[index] for index in indices])

    def _delete(self, entries: Sequence[pb.StoreEntry]) -> None:
        self._connection.run((b"UNLINK", key_of(entry.name)) for entry in entries)

    def _decrypt(self, entry: pb.StoreEntry, portion: Portion, reply: object) -> list[bytes] | None:
        if not isinstance(reply, list) or len(reply) != len(portion.sizes):
            return None
        cipher, fields = self._cipher(entry), []
        for (field, size), found in zip(portion.sizes.items(), reply, strict=True):
            if (data := cipher.decrypt(field, found, size)) is None:
                return None
            fields.append(data)
        return fields

    def _cipher(self, entry: pb.StoreEntry) -> ValueCipher:
        return ValueCipher(self._key, entry.name, self._values(entry).layout)

    def _values(self, entry: pb.StoreEntry) -> BlockValues | StateValues:
        if not entry.is_state:
            return self._blocks[entry.shape]
        assert self._states
        return self._states


def _renewal(entry: pb.StoreEntry) -> Sequence[bytes | int]:
    return b"EXPIRE", key_of(entry.name), EXPIRY_S
