"""A page of the mirror as a value of the KV store.

A value is a Redis hash, so the store evicts it whole. Each rank writes and reads only the fields that it holds, since
its machine's mirror may have no others. No field has a checksum or a place in it.

| Page  | Field                       | Its bytes                                                          |
|-------|-----------------------------|--------------------------------------------------------------------|
| Block | `h<head>`                   | The 16 rows of one KV head. Latents count as head 0.               |
| State | `h<layer>.<head>`           | One head of one recurrent layer                                    |
| State | `c<layer>.<start>.<stop>`   | A run of a convolution's inputs, as float32 [taps, channels]       |

Ranks may divide channels anywhere. So a rank writes the runs that it holds, and a reader takes any that cover its own.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from phalanx.protos import BLOCK_SIZE
from phalanx.shard.cache.spec import BlockShape
from phalanx.shard.cache.state_spec import VALUE_BYTES, StateSpec
from phalanx.shard.mirror import files
from phalanx.shard.mirror.files import MirrorFiles
from phalanx.shard.mirror.mirror import Turn
from phalanx.shard.mirror.row_buffer import RowBuffer
from phalanx.shard.mirror.state_files import StateFiles, StatePart

_RUN = re.compile(rb"c(0|[1-9]\d{0,8})\.(0|[1-9]\d{0,8})\.([1-9]\d{0,8})")
_MOST_RUNS = 256
"""Of one layer's channels. Groups of every size from 1 to 8 together write up to 108."""

Fields = dict[bytes, memoryview]


class RankPages(NamedTuple):
    """One rank's part of the mirror, in one epoch."""

    blocks: MirrorFiles
    shapes: Sequence[BlockShape]
    turn: Turn
    """The blocks' pages that this rank moves. Ranks take turns only if they all hold the same."""
    states: StateFiles | None
    state_specs: Sequence[StateSpec]


class Portion(NamedTuple):
    """Fields that are fetched together, each with its size, and the call that writes their bytes to the mirror."""

    sizes: Mapping[bytes, int]
    put: Callable[[Sequence[bytes]], None]


class BlockValues:
    """The pages of one shape. It has a buffer, so it serves one thread."""

    def __init__(self, mirror: MirrorFiles, shape: BlockShape, number: int) -> None:
        self.layout = f"block {number} {shape.heads} {len(shape.layers)} {shape.row_bytes}".encode()
        size, data = BLOCK_SIZE * shape.row_bytes, memoryview(bytearray(BLOCK_SIZE * shape.slot_bytes))
        self._mirror, self._rows = mirror, RowBuffer(data, shape, number)
        self._fields = {b"h%d" % head: data[n * size : (n + 1) * size] for n, head in enumerate(shape.held_heads)}
        self._sizes = dict.fromkeys(self._fields, size)
        self.last_field, self.most_fields = list(self._fields)[-1], shape.heads

    def take(self, page: int) -> Iterator[Fields | None]:
        """Reads the page's fields from the mirror, or None if they fail their checksums. The next read reuses them."""
        files.read(self._mirror.transfers(self._rows, places := _places(page)))
        _, failed = self._rows.check(places)
        yield None if failed else self._fields

    def portions(self, page: int, present: Iterable[bytes]) -> list[Portion]:
        """This rank's part of the page. It is the same whatever fields are `present`."""
        return [Portion(self._sizes, partial(self._put, page))]

    def _put(self, page: int, heads: Sequence[bytes]) -> None:
        for view, data in zip(self._fields.values(), heads, strict=True):
            view[:] = data
        self._rows.seal(places := _places(page))
        files.write(self._mirror.transfers(self._rows, places))


class StateValues:
    """The pages of saved states, a layer at a time."""

    def __init__(self, mirror: StateFiles, specs: Iterable[StateSpec]) -> None:
        self._mirror, self._specs = mirror, list(specs)
        self.layout = f"state {[(s.taps, s.channels, s.heads, s.head_bytes) for s in self._specs]}".encode()
        self.most_fields = sum(spec.heads + _MOST_RUNS for spec in self._specs)

    def take(self, page: int) -> Iterator[Fields | None]:
        """As `BlockValues.take`, for each layer in turn."""
        for layer, spec in enumerate(self._specs):
            inputs = np.empty((spec.taps, sum(map(len, spec.held_channels))), np.uint32)
            heads = np.empty((len(spec.held_heads), spec.head_bytes), np.uint8)
            if not (self._read(page, 2 * layer, inputs) and self._read(page, 2 * layer + 1, heads)):
                yield None
                return
            fields = {b"h%d.%d" % (layer, head): data.data for head, data in zip(spec.held_heads, heads, strict=True)}
            at = 0
            for run in filter(None, spec.held_channels):
                fields[_run_field(layer, run)] = _bytes_of(inputs[:, at : (at := at + len(run))].copy())
            if fields:
                yield fields

    def portions(self, page: int, present: Iterable[bytes]) -> list[Portion] | None:
        """`present` has the value's fields. None if they do not cover this rank's channels."""
        runs = defaultdict[int, list[range]](list)
        for field in present:
            if match := _RUN.fullmatch(field):
                runs[int(match[1])].append(range(int(match[2]), int(match[3])))
        portions = []
        for layer, spec in enumerate(self._specs):
            cover = _cover(spec.held_channels, [run for run in runs[layer][:_MOST_RUNS] if run.stop <= spec.channels])
            if cover is None:
                return None
            sizes = {_run_field(layer, run): VALUE_BYTES * spec.taps * len(run) for run in cover}
            sizes |= {b"h%d.%d" % (layer, head): spec.head_bytes for head in spec.held_heads}
            if sizes:
                portions.append(Portion(sizes, partial(self._put, page, layer, cover)))
        return portions

    def _read(self, page: int, tensor: int, into: np.ndarray) -> bool:
        transfers, finish = self._mirror.to_read(page, StatePart(tensor, _bytes_of(into)))
        files.read(transfers)
        return finish()

    def _put(self, page: int, layer: int, cover: Sequence[range], fields: Sequence[bytes]) -> None:
        spec = self._specs[layer]
        whole = np.empty((spec.taps, spec.channels), np.uint32)
        for run, data in zip(cover, fields, strict=False):
            whole[:, run.start : run.stop] = np.frombuffer(data, np.uint32).reshape(spec.taps, -1)
        inputs = np.concatenate([whole[:, run.start : run.stop] for run in spec.held_channels], axis=1)
        files.write(self._mirror.to_write(page, StatePart(2 * layer, _bytes_of(inputs))))
        files.write(self._mirror.to_write(page, StatePart(2 * layer + 1, memoryview(b"".join(fields[len(cover) :])))))


def _places(page: int) -> range:
    return range(page * BLOCK_SIZE, (page + 1) * BLOCK_SIZE)


def _bytes_of(values: np.ndarray) -> memoryview:
    return values.reshape(-1).view(np.uint8).data


def _run_field(layer: int, run: range) -> bytes:
    return b"c%d.%d.%d" % (layer, run.start, run.stop)


def _cover(wanted: Iterable[range], runs: Sequence[range]) -> list[range] | None:
    """Some of `runs` that together have all of `wanted`."""
    chosen: dict[range, None] = {}
    for need in wanted:
        at = need.start
        while at < need.stop:
            if not (having := [run for run in runs if at in run]):
                return None
            best = max(having, key=lambda run: (min(run.stop, need.stop), -len(run)))
            chosen[best], at = None, best.stop
    return list(chosen)
