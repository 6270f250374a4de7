"""Qwen3-VL and Qwen3.5: pictures are cut as for Qwen2.5-VL, and go through one tower that all four families share.

Qwen3-VL's tower also gives features from a few of its inner layers (DeepStack), which follow the embedding in each row.
"""

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from phalanx.errors import ConfigError
from phalanx.vision.qwen2_5_vl import Qwen25Vl
from phalanx.vision.side import Parts

if TYPE_CHECKING:
    from torch import Tensor


class Qwen3Vl(Qwen25Vl):
    # As published. The image processor's own defaults are Qwen2-VL's, which would normalise colours wrongly.
    _defaults: Mapping[str, Any] = {
        "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    _forced: Mapping[str, Any] = {}
    """Settings of the tower that hold whatever its config says."""

    @classmethod
    def import_tower(cls) -> None:
        importlib.import_module("transformers.models.qwen3_vl.modeling_qwen3_vl")

    @property
    def row_parts(self) -> int:
        return 1 + len(self._vision.deepstack_visual_indexes)

    def _load_network(self, parts: Parts) -> Any:
        from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

        network = parts.module(lambda: Qwen3VLVisionModel(self._vision), "model.visual.", "visual.")
        layers, depth, width = self._vision.deepstack_visual_indexes, self._vision.depth, self._vision.out_hidden_size
        # The decoder cuts a row into its parts by width alone.
        if len(set(layers).intersection(range(depth))) != len(layers):
            raise ConfigError(
                f"deepstack_visual_indexes is {layers}; it must list distinct layers of 0 to {depth - 1}."
            )
        if width != (hidden_size := self.config.get("text_config", {}).get("hidden_size", width)):
            raise ConfigError(f"The image tower's out_hidden_size is {width}, and the hidden_size is {hidden_size}.")
        return network

    def _features(self, output: Any) -> Sequence["Tensor"]:
        return [output.pooler_output, *output.deepstack_features]

    @functools.cached_property
    def _vision(self) -> Any:
        from transformers import Qwen3VLVisionConfig

        given = {**(self.config.get("vision_config") or {}), **self._forced}
        return Qwen3VLVisionConfig(**{name: value for name, value in given.items() if name != "model_type"})


class Qwen35(Qwen3Vl):
    _forced: Mapping[str, Any] = {"deepstack_visual_indexes": []}
