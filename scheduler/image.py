"""An image as the engine knows it: tokens, and the pixels from which shards compute some of their embeddings."""

import functools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True, eq=False)
class Piece:
    """What a tower encodes in one go, such as a tile."""

    key: bytes
    """A hash of its pixels."""
    pixels: bytes = field(repr=False)
    rows: int
    is_whole: bool = False
    """Whether it is a whole picture of any size, which can take a CPU minutes, and so is encoded over many steps."""


@dataclass(frozen=True, eq=False, repr=False)
class Image:
    digest: bytes
    """Equal for images that the model sees alike."""
    token_ids: "array[int]"
    pieces: Sequence[Piece]
    sources: "array[int]"
    rows: "array[int]"
    """For each token, the piece that has a row for it, or -1, and which of its rows that is."""
    grid: tuple[int, int] = (0, 0)
    """The rows and columns of its tokens, if RoPE has an axis for each. They then take only as many positions as the
    longer side has."""
    file: str | bytes = b""
    """The picture as its caller gave it, or its data: URL. Only a gateway keeps this, for its replicas."""

    @functools.cached_property
    def size_bytes(self) -> int:
        return sum(len(piece.pixels) for piece in self.pieces) + len(self.file)

    @property
    def saved_positions(self) -> int:
        return len(self.token_ids) - max(self.grid) if self.grid[0] else 0


class PlacedImage(NamedTuple):
    """In a prompt."""

    start: int
    image: Image

    @property
    def stop(self) -> int:
        return self.start + len(self.image.token_ids)


def image_rows(images: Sequence[PlacedImage], start: int, stop: int) -> Iterator[tuple[int, Piece, int]]:
    """For each position in start:stop that has a row of an image: the position, the piece and the row."""
    for first, image in images:
        for index in range(max(start - first, 0), min(stop - first, len(image.token_ids))):
            if (source := image.sources[index]) >= 0:
                yield first + index, image.pieces[source], image.rows[index]


def rope_axes(images: Sequence[PlacedImage], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """RoPE's time, row and column for each position in start:stop, as far as the end of the last image."""
    text_start = shift = 0
    for placed in images:
        for position in range(max(start, text_start), min(stop, placed.start)):
            yield position - shift, position - shift, position - shift
        origin, columns = placed.start - shift, placed.image.grid[1]
        for index in range(max(start - placed.start, 0), min(stop, placed.stop) - placed.start):
            yield origin, origin + index // columns, origin + index % columns
        text_start, shift = placed.stop, shift + placed.image.saved_positions
