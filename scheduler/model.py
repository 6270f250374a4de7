"""What the scheduler knows about the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from phalanx.formats.rope_config import RopeSwitch


@dataclass(frozen=True)
class Model:
    name: str
    """A hub name or an absolute folder."""
    revision: str
    folder: str
    config_json: str
    model_type: str
    checkpoint_dtype: str
    max_positions: int
    vocab_size: int
    """The tokens that both the embedding and the tokenizer have."""
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Sampling`, from generation_config.json."""
    rope_switch: RopeSwitch | None = None
    image_settings: str = ""
    """Those of its image processor, in JSON. Empty if it takes no images."""
