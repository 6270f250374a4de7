"""The rows of images that one rank has encoded, and their way into a step."""

import io
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from phalanx.protos import MAX_IMAGE_ROWS
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.device.staging import Staging
from phalanx.shard.models.tower import Tower
from phalanx.shard.runner.inputs import ints


class ImageRows:
    """A row is held by one rank alone, which adds it to its term of the embedding. The sum that gives every rank the
    embedding then carries the image too, and stays exact: it has at most two terms that are not zero.
    """

    def __init__(self, tower: Tower, limits: pb.Slice) -> None:
        self.tower = tower
        self._limits = limits
        self._pieces: dict[int, Tensor | None] = {}
        """By number. None for another rank's."""

    def clear(self) -> None:
        self._pieces.clear()

    def encode(self, images: pb.Images, tick: Callable[[], None]) -> None:
        for number in images.dropped:
            del self._pieces[number]
        for piece in images.pieces:
            self._pieces[piece.number] = None
            if piece.rank == self._limits.rank:
                pixels = np.load(io.BytesIO(piece.pixels))
                self._pieces[piece.number] = self.tower.encode(pixels, self._limits.threads, tick)

    def insert(self, images: pb.Images, staging: Staging, embedded: Tensor) -> None:
        """Changes this rank's term [T, hidden size] in place."""
        places, numbers, rows = ints(images.rows).reshape(-1, 3).T.astype(np.int64)
        _check(places, len(embedded))
        if not self.tower.side.adds_rows:
            embedded.index_fill_(0, staging.upload(places), 0)
        for number in np.unique(numbers).tolist():
            if (encoded := self._pieces[number]) is not None:
                _check(own := rows[numbers == number], len(encoded))
                taken = encoded.index_select(0, staging.upload(own))
                embedded.index_add_(0, staging.upload(places[numbers == number]), taken)

    def fill_for_profile(self) -> None:
        """Takes the most memory that images can: all the rows that a group keeps, and the largest encoding."""
        shape, tower = self.tower.side.largest_piece(self._limits.max_model_len), self.tower
        rows = tower.encode(np.zeros(tower.side.largest_piece(1), np.uint8), 1, lambda: None)
        self._pieces[0] = torch.empty(MAX_IMAGE_ROWS, rows.shape[1], dtype=rows.dtype, device=rows.device)
        self._pieces[1] = tower.encode(np.zeros(shape, np.uint8), 1, lambda: None)


def _check(indices: np.typing.NDArray[np.int64], limit: int) -> None:
    if not 0 <= indices.min() <= indices.max() < limit:
        raise ValueError("A step has a row of an image out of range.")
