"""What a family must say about its images."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy.typing as npt

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor, nn

Pixels = npt.NDArray[Any]
Layer = Callable[["Tensor"], "Tensor"]


class PixelPiece(NamedTuple):
    """A part of a picture that the tower encodes on its own, such as a tile."""

    pixels: Pixels
    places: Sequence[int]
    """For each row of its encoding, which of the picture's patch tokens gets it, or -1 for none."""


class Cut(NamedTuple):
    text: str
    """What takes the place of the picture's placeholder. It begins and ends with special tokens."""
    pieces: Sequence[PixelPiece]
    grid: tuple[int, int] = (0, 0)
    """The rows and columns of its tokens, if RoPE has an axis for each."""


class Parts(Protocol):
    """Reads a tower's weights, and runs them on the shard's device. A name is the checkpoint's."""

    def shape(self, name: str) -> tuple[int, ...] | None: ...

    def tensor(self, name: str, *shape: int) -> "Tensor": ...

    def linear(self, name: str, rows: int, columns: int, has_bias: bool = True) -> Layer: ...

    def module(self, build: Callable[[], "nn.Module"], *prefixes: str) -> Any:
        """One of transformers' modules, with the weights under whichever of the prefixes the checkpoint has."""

    def attend(self, queries: "Tensor", keys: "Tensor", values: "Tensor") -> "Tensor":
        """Each is [batch, heads, tokens, head size], and so is the result. Every token sees every other."""

    def skip(self, prefix: str) -> None:
        """Says that these weights are not needed."""

    def normalize(self, pixels: "Tensor", mean: Sequence[float], std: Sequence[float], axis: int) -> "Tensor":
        """From floats of 0 to 1, with their colours along that axis, to the tower's input and its type."""


class ImageSide(ABC):
    placeholder: str
    """The token that stands for a picture in a prompt."""
    markup: str
    """What stands for one in a chat whose template knows nothing of pictures."""
    patch_token: str
    """The token whose embedding a row of the tower replaces, or is added to."""
    adds_rows = False
    is_tiled = True
    """Whether its pieces have a fixed, small size. Otherwise a piece is a whole picture."""
    leads = False
    """Whether pictures go at the start of a prompt that has no placeholders."""
    tensors: str
    """A pattern for the names of the tower's weights."""
    chat_template: str | None = None
    """For a checkpoint that has none."""

    def __init__(self, config: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        self.config = config
        self.settings = settings

    def frame(self, text: str, is_chat: bool, has_images: bool, start_token: str) -> str:
        """The prompt as the family's own processor would write it. `start_token` is empty if none is wanted."""
        return text

    @classmethod  # noqa: B027
    def import_tower(cls) -> None:
        """Does ahead of time any slow imports of `load_tower`."""

    @property
    def row_parts(self) -> int:
        """The width of a row, in hidden sizes. Part 0 is the embedding, and part i is added after text layer i - 1."""
        return 1

    @property
    @abstractmethod
    def seen_pixels(self) -> int:
        """No picture is cut at a size of more pixels than this."""

    @abstractmethod
    def cut(self, picture: "Image") -> Cut:
        """Takes an RGB picture of any size, or raises ValueError."""

    @abstractmethod
    def load_tower(self, parts: Parts) -> Layer:
        """A function from a piece's pixels, as float32, to its rows [places, row_parts * hidden size]."""

    @abstractmethod
    def largest_piece(self, max_tokens: int) -> tuple[int, ...]:
        """The shape of the pixels that take the most memory to encode."""
