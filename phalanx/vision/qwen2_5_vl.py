"""Qwen2.5-VL: a picture keeps its shape and goes through the tower whole. RoPE has axes for its rows and columns."""

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from phalanx.vision.side import Cut, ImageSide, Layer, Parts, PixelPiece

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

_MOST_PIXELS = 1 << 24
"""Whatever the settings, so that a picture fits a step's message. No published settings allow more."""


class Qwen25Vl(ImageSide):
    placeholder = patch_token = "<|image_pad|>"
    markup = f"<|vision_start|>{placeholder}<|vision_end|>"
    is_tiled = False
    tensors = r"^(model\.)?visual\."
    _defaults: Mapping[str, Any] = {}
    """For settings of the image processor that a checkpoint leaves out."""

    @classmethod
    def import_tower(cls) -> None:
        importlib.import_module("transformers.models.qwen2_5_vl.modeling_qwen2_5_vl")

    @property
    def seen_pixels(self) -> int:
        return int(self._processor.size["longest_edge"])

    def cut(self, picture: "Image") -> Cut:
        found, patch, merge = self._processor(picture), self._vision.patch_size, self._vision.spatial_merge_size
        _, height, width = map(int, found["image_grid_thw"][0])
        grid = height // merge, width // merge
        pixels, tokens = found["pixel_values"].astype(np.uint8).reshape(height, width, 3, patch**2), grid[0] * grid[1]
        return Cut(self.patch_token * tokens, [PixelPiece(pixels, range(tokens))], grid)

    def load_tower(self, parts: Parts) -> Layer:
        import torch

        tower = self._load_network(parts)
        mean, std, frames = self._processor.image_mean, self._processor.image_std, self._vision.temporal_patch_size

        def encode(patches: "Tensor") -> "Tensor":
            grid = torch.tensor([[1, *patches.shape[:2]]], device=patches.device)
            # The tower takes video, of which a picture is the same frame over again.
            video = parts.normalize(patches.flatten(0, 1) / 255, mean, std, axis=1).repeat(1, 1, frames)
            return torch.cat(list(self._features(tower(video.flatten(1), grid))), 1)

        return encode

    def largest_piece(self, max_tokens: int) -> tuple[int, ...]:
        patch, merge = self._vision.patch_size, self._vision.spatial_merge_size
        side = int(np.ceil(min(max_tokens, self._processor.size["longest_edge"] / (patch * merge) ** 2) ** 0.5))
        return side * merge, side * merge, 3, patch**2

    def _load_network(self, parts: Parts) -> Any:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

        return parts.module(lambda: Qwen2_5_VisionTransformerPretrainedModel(self._vision), "visual.", "model.visual.")

    def _features(self, output: Any) -> Sequence["Tensor"]:
        """The parts of the rows, from the network's output."""
        return [output.pooler_output]

    @functools.cached_property
    def _vision(self) -> Any:
        from transformers import Qwen2_5_VLVisionConfig

        return Qwen2_5_VLVisionConfig(**{k: v for k, v in self.config["vision_config"].items() if k != "model_type"})

    @functools.cached_property
    def _processor(self) -> Any:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        settings = {**self._defaults, **self.settings}
        size = self._defaults.get("size", Qwen2VLImageProcessorPil.size) | (settings.get("size") or {})
        least = settings.pop("min_pixels", None) or size["shortest_edge"]
        most = min(settings.pop("max_pixels", None) or size["longest_edge"], _MOST_PIXELS)
        ours = {
            "size": {"shortest_edge": min(least, most), "longest_edge": most},
            "patch_size": self._vision.patch_size,
            "merge_size": self._vision.spatial_merge_size,
            # Pixels travel as bytes, and once.
            "do_resize": True,
            "do_rescale": False,
            "do_normalize": False,
            "temporal_patch_size": 1,
        }
        return Qwen2VLImageProcessorPil(**settings | ours)
