"""Which pieces of images the ranks have encoded. They hold the rows, and the scheduler decides which."""

import operator
from array import array
from collections import OrderedDict
from typing import NamedTuple

from phalanx.protos import MAX_IMAGE_ROWS, MAX_PIXEL_BYTES
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.image import Piece, image_rows


class _Held(NamedTuple):
    number: int
    rows: int


class _Cost(NamedTuple):
    """Of a step."""

    new_pieces: int = 0
    pixel_bytes: int = 0
    rows: int = 0


class ImageCache:
    """For one epoch. Pieces are dealt to the ranks in turn, and each is encoded in the first step that needs it.

    A step encodes only a few, so the streams beside a large picture keep moving, and a fault loses little.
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
        """By the step being made."""

    def fit(self, sequence: Sequence, tokens: int) -> int:
        """How many of its next tokens the step can take. The first sequence always gets some."""
        start = sequence.scheduled
        if start < sequence.request.images_end:
            for position, piece, _ in image_rows(sequence.request.images, start, start + tokens):
                if piece.key not in self._needed and not self._take(piece):
                    self.is_full = True
                    return position - start
        return tokens

    def plan(self, step: pb.StepRequest, batch: Batch) -> None:
        """Adds to a step all that its images need, and begins the next."""
        self.is_full = False
        if needed := self._needed:
            self._needed, self._spent = {}, _Cost()
            self._hold(step.images, needed)
            rows, first_row = array("i"), 0
            for sequence, start, stop, *_ in batch.entries():
                for position, piece, row in image_rows(sequence.request.images, start, stop):
                    rows.extend((first_row + position - start, self._held[piece.key].number, row))
                first_row += stop - start
            step.images.rows = rows.tobytes()

    def _take(self, piece: Piece) -> bool:
        is_new = piece.key not in self._held
        wanted = _Cost(*map(operator.add, self._spent, (is_new, is_new * len(piece.pixels), piece.rows)))
        if self._needed and any(map(operator.gt, wanted, self._most)):
            return False
        self._needed[piece.key], self._spent = piece, wanted
        return True

    def _hold(self, images: pb.Images, needed: dict[bytes, Piece]) -> None:
        for key, piece in needed.items():
            if key not in self._held:
                self._held[key] = _Held(self.encoded, piece.rows)
                images.pieces.add(number=self.encoded, rank=self.encoded % self._ranks, pixels=piece.pixels)
                self.encoded, self._rows = self.encoded + 1, self._rows + piece.rows
            self._held.move_to_end(key)
        while self._rows > MAX_IMAGE_ROWS:
            _, oldest = self._held.popitem(last=False)
            images.dropped.append(oldest.number)
            self._rows -= oldest.rows
