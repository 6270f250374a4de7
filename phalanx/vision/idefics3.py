"""Idefics3 and SmolVLM: a picture is a grid of square tiles and then a view of the whole, each through SigLIP."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

from phalanx.vision.side import Cut, ImageSide, Layer, Parts, PixelPiece

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

_BORDER = "<fake_token_around_image>"


class Idefics3(ImageSide):
    placeholder = markup = patch_token = "<image>"
    tensors = r"^model\.(vision_model|connector)\."
    _classes = "Idefics3"
    """How transformers' names for the family begin."""

    @classmethod
    def import_tower(cls) -> None:
        cls._code("modeling")

    @property
    def seen_pixels(self) -> int:
        return int(max(self._processor.size["longest_edge"] or 0, self._tile)) ** 2

    def cut(self, picture: "Image") -> Cut:
        found = self._processor(picture, do_rescale=False, do_normalize=False, do_pad=False, return_row_col_info=True)
        (tiles,), ((rows,),), ((columns,),) = found["pixel_values"], found["rows"], found["cols"]
        each = (self._tile // self._config.vision_config.patch_size // self._config.scale_factor) ** 2
        patches = self.patch_token * each
        lines = (
            "".join(f"{_BORDER}<row_{row}_col_{column}>{patches}" for column in range(1, columns + 1)) + "\n"
            for row in range(1, rows + 1)
        )
        text = "".join(lines) + "\n" * bool(rows) + f"{_BORDER}<global-img>{patches}{_BORDER}"
        return Cut(
            text, [PixelPiece(tile, range(index * each, (index + 1) * each)) for index, tile in enumerate(tiles)]
        )

    def load_tower(self, parts: Parts) -> Layer:
        code, config = self._code("modeling"), self._config
        tower = parts.module(
            lambda: getattr(code, f"{self._classes}VisionTransformer")(config.vision_config), "model.vision_model."
        )
        connector = parts.module(lambda: getattr(code, f"{self._classes}Connector")(config), "model.connector.")
        mean, std = (self.settings.get(name) or [0.5] * 3 for name in ("image_mean", "image_std"))

        def encode(tile: "Tensor") -> "Tensor":
            rows: Tensor = connector(tower(parts.normalize(tile / 255, mean, std, axis=0)[None]).last_hidden_state)[0]
            return rows

        return encode

    def largest_piece(self, max_tokens: int) -> tuple[int, ...]:
        return 3, self._tile, self._tile

    @property
    def _tile(self) -> int:
        return int(self.settings.get("max_image_size", {}).get("longest_edge", self._config.vision_config.image_size))

    @functools.cached_property
    def _config(self) -> Any:
        known = {name: value for name, value in self.config.items() if name != "quantization_config"}
        return getattr(self._code("configuration"), f"{self._classes}Config").from_dict(known)

    @functools.cached_property
    def _processor(self) -> Any:
        processor = getattr(self._code("image_processing_pil"), f"{self._classes}ImageProcessorPil")
        return processor(**{**self.settings, "max_image_size": {"longest_edge": self._tile}})

    @classmethod
    def _code(cls, kind: str) -> Any:
        family = cls._classes.lower()
        return importlib.import_module(f"transformers.models.{family}.{kind}_{family}")


class SmolVlm(Idefics3):
    """SmolVLM2. The first SmolVLM is published as an Idefics3."""

    _classes = "SmolVLM"
