"""The rows of images that one rank has encoded, and their way into a step."""

import functools
import io
import time
from collections.abc import Callable

import numpy as np
from torch import Tensor
from torch.nn import functional

from phalanx.protos import MAX_IMAGE_ROWS
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.device.pausable import Pausable
from phalanx.shard.device.staging import Staging
from phalanx.shard.models.tower import Tower
from phalanx.shard.runner.inputs import ints

_TURN_S = 0.1


class ImageRows:
    """A row is held by one rank alone, which adds it to its term of the embedding. The sum that gives every rank the
    embedding then carries the image too, and stays exact: it has at most two terms that are not zero.
    """

    def __init__(self, tower: Tower, limits: pb.Slice) -> None:
        self.tower = tower
        """That of the last step's weights."""
        self._limits = limits
        self._pieces: dict[int, Tensor | None] = {}
        """By number. None for another rank's, and for one that is still being encoded."""
        self._begun: dict[int, Pausable[Tensor]] = {}
        """The encodings that go on from step to step, in the order of their next turns."""
        self._finished: list[int] = []
        self._rests_until = 0.0

    def clear(self) -> None:
        while self._begun:
            self._begun.popitem()[1].cancel()
        self._pieces.clear()
        self._finished.clear()

    def encode(self, images: pb.Images, tick: Callable[[], None]) -> None:
        for number in images.dropped:
            del self._pieces[number]
            if unwanted := self._begun.pop(number, None):
                unwanted.cancel()
        for piece in images.pieces:
            self._pieces[piece.number] = None
            if piece.rank == self._limits.rank:
                self._pieces[piece.number] = self._encode(self.tower, piece.pixels, tick)
        for piece in images.begun:
            self._pieces[piece.number] = None
            if piece.rank == self._limits.rank and self.tower.is_on_cpu:
                self._begun[piece.number] = Pausable(functools.partial(self._encode, self.tower, piece.pixels))
            elif piece.rank == self._limits.rank:
                self._finish(piece.number, self._encode(self.tower, piece.pixels, tick))

    def advance(self, has_tokens: bool, tick: Callable[[], None]) -> list[int]:
        """Gives a begun piece a turn, in any step. Returns the numbers of those that have been finished in this step.

        Beside tokens, a turn is followed by a rest that is as long, so that streams keep half of the rank's time.
        """
        if self._begun and not (has_tokens and time.monotonic() < self._rests_until):
            number, started_at = next(iter(self._begun)), time.monotonic()
            work = self._begun[number] = self._begun.pop(number)
            if (rows := work.run(_TURN_S, tick)) is not None:
                del self._begun[number]
                self._finish(number, rows)
            self._rests_until = 2 * time.monotonic() - started_at
        finished, self._finished = self._finished, []
        return finished

    def insert(self, images: pb.Images, staging: Staging, embedded: Tensor) -> Tensor:
        """This rank's term of the embedding [T, hidden size], with its rows of images. `embedded` may be changed.

        The result is as wide as a row. A token of text has zeros after its embedding.
        """
        places, numbers, rows = ints(images.rows).reshape(-1, 3).T.astype(np.int64)
        _check(places, len(embedded))
        if more := self.tower.side.row_parts - 1:
            embedded = functional.pad(embedded, (0, more * embedded.shape[1]))
        if not self.tower.side.adds_rows:
            embedded.index_fill_(0, staging.upload(places), 0)
        for number in np.unique(numbers).tolist():
            if (encoded := self._pieces[number]) is not None:
                _check(own := rows[numbers == number], len(encoded))
                taken = encoded.index_select(0, staging.upload(own))
                embedded.index_add_(0, staging.upload(places[numbers == number]), taken)
        return embedded

    def fill_for_profile(self) -> None:
        """Takes the most memory that images can: all the rows that a group keeps, and the largest encoding."""
        shape, tower = self.tower.side.largest_piece(self._limits.max_model_len), self.tower
        rows = tower.encode(np.zeros(tower.side.largest_piece(1), np.uint8), 1, lambda: None)
        self._pieces[0] = rows.new_zeros(MAX_IMAGE_ROWS, rows.shape[1])
        self._pieces[1] = tower.encode(np.zeros(shape, np.uint8), 1, lambda: None)

    def illustrate_for_profile(self, step: pb.StepRequest) -> None:
        """Gives every token of a step a row from `fill_for_profile`. Wide rows make a step take more than text does."""
        places = np.arange(len(ints(step.token_ids)))
        step.images.rows = np.stack([places, np.zeros_like(places), places % MAX_IMAGE_ROWS], 1).astype("<i4").tobytes()

    def _encode(self, tower: Tower, pixels: bytes, tick: Callable[[], None]) -> Tensor:
        return tower.encode(np.load(io.BytesIO(pixels)), self._limits.threads, tick)

    def _finish(self, number: int, rows: Tensor) -> None:
        self._pieces[number] = rows
        self._finished.append(number)


def _check(indices: np.typing.NDArray[np.int64], limit: int) -> None:
    if not 0 <= indices.min() <= indices.max() < limit:
        raise ValueError("A step has a row of an image out of range.")
