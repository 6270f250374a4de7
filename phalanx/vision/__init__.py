"""The image side of each family that has one, by the model_type of its config.json.

A side is one file, which three processes use: the scheduler for its prompts, a decoding process to cut pictures up, and
a shard's worker for its tower. So torch and transformers are imported only inside the methods that need them.
"""

import json

from phalanx.vision.idefics3 import Idefics3, SmolVlm
from phalanx.vision.molmo import Molmo
from phalanx.vision.qwen2_5_vl import Qwen25Vl
from phalanx.vision.qwen3_vl import Qwen3Vl, Qwen35
from phalanx.vision.side import ImageSide

SIDES: dict[str, type[ImageSide]] = {
    "idefics3": Idefics3,
    "molmo": Molmo,
    "qwen2_5_vl": Qwen25Vl,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3Vl,
    "smolvlm": SmolVlm,
}


def open_side(config_json: str, settings_json: str) -> ImageSide:
    """From a config.json, and the settings of the model's image processor."""
    config = json.loads(config_json)
    return SIDES[config["model_type"]](config, json.loads(settings_json))
