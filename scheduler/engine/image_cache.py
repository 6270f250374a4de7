"""Which pieces of images the ranks have encoded. They hold the rows, and the scheduler decides which."""

import operator
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from phalanx.protos import MAX_IMAGE_ROWS, MAX_PIXEL_BYTES
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.image import Piece, image_rows

_SMALL_ROWS = 1024
"""Whole pictures of up to this many rows queue apart from larger ones, so that they do not wait minutes for those."""
_ROWS_KEPT_FOR_SMALL = 4 * _SMALL_ROWS


class _Held(NamedTuple):
    number: int
    rows: int


class _Begun(NamedTuple):
    key: bytes
    rank: int
    rows: int
    weights_id: str


class _Cost(NamedTuple):
    """What the images of one step cost."""

    new_pieces: int = 0
    pixel_bytes: int = 0
    rows: int = 0


def _key_of(piece: Piece, sequence: Sequence) -> bytes:
    """Each set of weights has a tower of its own."""
    return piece.key + sequence.request.weights_id.encode()


class ImageCache:
    """For one epoch. Pieces are dealt to the ranks.

    A tile is encoded in the first step that needs it. A step encodes only a few, so the streams beside a large picture
    keep moving, and a fault loses little. A whole picture is instead queued and then begun: its rank works on it a
    little in each step, and the sequences that need it wait until the rank says that it is done.
    """

    def __init__(self, ranks: int = 1, pieces_each: int = 1) -> None:
        self.encoded = 0
        self.is_full = False
        """Whether the step being made has had to cut a chunk short."""
        self._ranks = ranks
        self._spent, self._most = _Cost(), _Cost(ranks * pieces_each, MAX_PIXEL_BYTES, MAX_IMAGE_ROWS)
        self._held: OrderedDict[bytes, _Held] = OrderedDict()
        """The least recently used first."""
        self._rows = 0
        self._needed: dict[bytes, Piece] = {}
        """The pieces that the step being made needs."""
        self._queued: dict[bytes, tuple[Piece, str]] = {}
        """Each with the id of the weights that it waits for."""
        self._begun: dict[int, _Begun] = {}
        """The pictures that ranks are encoding, by number. Their rows already count as held."""
        self._users: dict[bytes, dict[Sequence, int]] = {}
        """For each whole picture in use, the sequences that need it, and the position at which each has passed it."""

    @property
    def has_work(self) -> bool:
        """Whether a step is due even if it has no tokens."""
        return bool(self._queued or self._begun)

    @property
    def suspects(self) -> list[Sequence]:
        """The sequences whose pictures the ranks work on, in whatever step."""
        return [sequence for begun in self._begun.values() for sequence in self._users[begun.key]]

    @property
    def weights_in_use(self) -> set[str]:
        return {begun.weights_id for begun in self._begun.values()}

    def has_queued(self, weights_id: str) -> bool:
        """Whether a picture waits to begin, which it can only in a step of its own weights."""
        return any(wanted == weights_id for _, wanted in self._queued.values())

    def fit(self, sequence: Sequence, tokens: int) -> int:
        """How many of its next tokens the step can take. The first sequence gets some unless it must wait."""
        start = sequence.scheduled
        if start < sequence.request.images_end:
            for position, piece, _ in image_rows(sequence.request.images, start, start + tokens):
                if piece.is_whole and not self._use(piece, sequence, position):
                    return position - start
                if (key := _key_of(piece, sequence)) not in self._needed and not self._take(key, piece):
                    self.is_full = True
                    return position - start
        return tokens

    def holds_back(self, sequence: Sequence) -> bool:
        """Whether a sequence that has not started needs a picture that another one waits for.

        If it starts only after that one, it finds their common prompt in the prefix cache.
        """
        for placed in sequence.request.images if self.has_work else ():
            if (piece := placed.image.pieces[0]).is_whole and self._is_pending(_key_of(piece, sequence)):
                return not self._use(piece, sequence, placed.start)
        return False

    def isolate(self, sequence: Sequence) -> None:
        """The next step ends the work on every picture that this sequence does not need."""
        for key, users in self._users.items():
            self._users[key] = {sequence: users[sequence]} if sequence in users else {}

    def confirm(self, results: Iterable[pb.StepResponse]) -> None:
        """Takes every rank's answer to a step."""
        for result in results if self._begun else ():
            for number in result.encoded_pieces:
                self._begun.pop(number, None)

    def plan(self, step: pb.StepRequest, batch: Batch, weights_id: str = "") -> None:
        """Adds to a step all that its images need, and begins the next."""
        self.is_full = False
        needed, self._needed = self._needed, {}
        if self._users:
            self._drop_unwanted(step.images)
            self._begin_queued(step.images, needed, weights_id)
        if needed:
            self._spent = _Cost()
            self._hold(step.images, needed)
            rows, first_row = array("i"), 0
            for sequence, start, stop, *_ in batch.entries():
                for position, piece, row in image_rows(sequence.request.images, start, stop):
                    rows.extend((first_row + position - start, self._held[_key_of(piece, sequence)].number, row))
                first_row += stop - start
            step.images.rows = rows.tobytes()

    def _take(self, key: bytes, piece: Piece) -> bool:
        is_new = key not in self._held
        wanted = _Cost(*map(operator.add, self._spent, (is_new, is_new * len(piece.pixels), piece.rows)))
        if self._needed and any(map(operator.gt, wanted, self._most)):
            return False
        self._needed[key], self._spent = piece, wanted
        return True

    def _use(self, piece: Piece, sequence: Sequence, position: int) -> bool:
        """Notes that the sequence needs a whole picture at that position. Returns whether its rows are ready."""
        users = self._users.setdefault(key := _key_of(piece, sequence), {})
        if users.get(sequence, 0) <= position:
            users[sequence] = next(placed.stop for placed in sequence.request.images if placed.stop > position)
        if key not in self._held:
            self._queued[key] = piece, sequence.request.weights_id
        return not self._is_pending(key)

    def _is_pending(self, key: bytes) -> bool:
        return key in self._queued or (key in self._held and self._held[key].number in self._begun)

    def _drop_unwanted(self, images: pb.Images) -> None:
        """Ends the work on pictures whose requests have all ended, and lets rows that are no longer in use give way."""
        for key, users in list(self._users.items()):
            is_pending = self._is_pending(key)
            self._users[key] = {
                sequence: stop
                for sequence, stop in users.items()
                if not sequence.finished and (is_pending or (sequence.cache and sequence.scheduled < stop))
            }
            if not self._users[key]:
                del self._users[key]
                if is_pending and not self._queued.pop(key, None):
                    del self._begun[self._held[key].number]
                    self._drop(images, key)

    def _begin_queued(self, images: pb.Images, needed: dict[bytes, Piece], weights_id: str) -> None:
        """In order of arrival, within each of the two sizes."""
        blocked, pixel_bytes = set[bool](), 0
        for key, (piece, wanted) in list(self._queued.items()):
            if (is_large := piece.rows > _SMALL_ROWS) in blocked:
                continue
            alike = [begun.rank for begun in self._begun.values() if (begun.rows > _SMALL_ROWS) == is_large]
            in_use = sum(self._held[other].rows for other in {*self._users, *needed} if other in self._held)
            has_room = not in_use or in_use + piece.rows + is_large * _ROWS_KEPT_FOR_SMALL <= MAX_IMAGE_ROWS
            fits_message = not pixel_bytes or pixel_bytes + len(piece.pixels) <= MAX_PIXEL_BYTES
            if not (has_room and fits_message and wanted == weights_id and len(alike) < self._most.new_pieces):
                blocked.add(is_large)
                continue
            # The rank with the fewest of this size, and among those the one with the least to do.
            rank = min(range(self._ranks), key=lambda rank: (alike.count(rank), self._begun_rows(rank)))
            self._begun[self.encoded] = _Begun(key, rank, piece.rows, weights_id)
            del self._queued[key]
            images.begun.add(number=self._add(key, piece), rank=rank, pixels=piece.pixels)
            pixel_bytes += len(piece.pixels)
        self._make_room(images, needed)

    def _begun_rows(self, rank: int) -> int:
        return sum(begun.rows for begun in self._begun.values() if begun.rank == rank)

    def _hold(self, images: pb.Images, needed: dict[bytes, Piece]) -> None:
        for key, piece in needed.items():
            if key not in self._held:
                number = self._add(key, piece)
                images.pieces.add(number=number, rank=number % self._ranks, pixels=piece.pixels)
            self._held.move_to_end(key)
        self._make_room(images, needed)

    def _add(self, key: bytes, piece: Piece) -> int:
        """Returns the piece's number."""
        self._held[key] = _Held(self.encoded, piece.rows)
        self.encoded, self._rows = self.encoded + 1, self._rows + piece.rows
        return self.encoded - 1

    def _make_room(self, images: pb.Images, needed: dict[bytes, Piece]) -> None:
        while self._rows > MAX_IMAGE_ROWS:
            self._drop(images, next(key for key in self._held if key not in needed and key not in self._users))

    def _drop(self, images: pb.Images, key: bytes) -> None:
        held = self._held.pop(key)
        images.dropped.append(held.number)
        self._rows -= held.rows
