"""What the scheduler knows about the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from phalanx.formats.peft import Adapter
from phalanx.formats.rope_config import RopeSwitch
from phalanx.formats.sentence_model import Pooling


@dataclass(frozen=True)
class DraftModel:
    """The fields are those of `Model`."""

    name: str
    revision: str
    folder: str
    config_json: str
    max_positions: int


@dataclass(frozen=True)
class Model:
    name: str
    """A hub name or an absolute folder."""
    revision: str
    folder: str
    """With links resolved."""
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
    settings_digest: str = ""
    """Of all but the weights that decides its output: the config, the tokenizer, the chat template and the defaults."""
    pin_key: bytes = field(default=b"", repr=False)
    """The secret under which a machine's processes share the open files of the weights. Empty if there are none."""
    drafter: DraftModel | None = None
    pooling: Pooling | None = None
    """None if the model generates."""
    adapter: Adapter | None = None
    """The adapter that came with the model. It applies to every request that names no other."""
    first_adapters: tuple[Adapter, ...] = ()
    """Those of --lora-modules."""
    lora_slots: int = 0
    """The adapters that a rank has room for. 0 if LoRA is off."""
    max_lora_rank: int = 0
    """--max-lora-rank, raised to the rank of `adapter`."""
    checked_tokenizer_files: str = ""
    """A digest of the tokenizer files that the last update brought, which need not be compared again."""
