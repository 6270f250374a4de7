"""What a replica tells a gateway of its model, so that both make the same tokens and the same text."""

import contextlib
import hashlib
import json
import os
import zlib
from typing import Any, NamedTuple

from tokenizers import Tokenizer as Backend
from tokenizers.models import BPE

from phalanx.errors import ConfigError, InvalidRequestError, first_line
from phalanx.formats.peft import Adapter
from phalanx.formats.sentence_model import Pooling
from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.model import Model
from phalanx.scheduler.text.conversation import Conversation, Message
from phalanx.scheduler.text.tokenizer import Tokenizer
from phalanx.vision import SIDES

MAX_TEXT_BYTES = 512 << 20

_TEXT_FLAGS = (
    *("default_chat_template_kwargs", "tool_call_parser", "reasoning_parser", "max_logprobs"),
    *("language_model_only", "limit_mm_per_prompt", "kv_cache_dtype"),
)
_FLAGS = ("model", "tokenizer", *_TEXT_FLAGS)
"""Only these travel: others are secrets, or name the replica's own files."""
_MODEL_FIELDS = (
    *("name", "revision", "config_json", "model_type", "checkpoint_dtype", "max_positions", "vocab_size"),
    *("sampling_defaults", "image_settings", "settings_digest"),
)


class ModelText(NamedTuple):
    flags: ModelConfig
    model: Model
    tokenizer: Tokenizer

    @property
    def id(self) -> str:
        """Replicas that keep one model in different folders have the same."""
        flags = [getattr(self.flags, name) for name in ("served_names", *_TEXT_FLAGS)]
        parts = self.model.settings_digest, flags, _tokenizer_settings(self.tokenizer)
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def write_text(text: ModelText) -> bytes:
    """It blocks. The tokenizer goes as it was loaded, so the gateway need not know how to read the model's files."""
    from transformers import PreTrainedTokenizerBase

    flags, model, tokenizer = text
    if type(tokenizer.pretrained).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template:
        raise ConfigError(
            "This model's tokenizer writes chats with code of its own, and a gateway runs no code from a replica. "
            "Start the replica without --trust-remote-code, and with a --chat-template."
        )
    facts = {name: getattr(model, name) for name in _MODEL_FIELDS} | {"eos_token_ids": sorted(model.eos_token_ids)}
    facts["pooling"] = model.pooling and model.pooling.to_json()
    facts["adapter"] = model.adapter and model.adapter.digest
    message = pb.ModelText(
        model_json=json.dumps(facts),
        flags_json=json.dumps({name: getattr(flags, name) for name in (*_FLAGS, "served_names")}),
        tokenizer_json=tokenizer.backend.to_str(),
        tokenizer_settings_json=json.dumps(_tokenizer_settings(tokenizer)),
    )
    return zlib.compress(message.SerializeToString(), 1)


def read_text(packed: bytes) -> ModelText:
    """It blocks, for seconds if transformers has yet to be imported."""
    try:
        message = pb.ModelText.FromString(zlib.decompressobj().decompress(packed, MAX_TEXT_BYTES))
        facts, given = json.loads(message.model_json), json.loads(message.flags_json)
        flags = ModelConfig(served_model_name=tuple(given["served_names"]), **{name: given[name] for name in _FLAGS})
        model = Model(
            folder=os.devnull,
            eos_token_ids=frozenset(facts["eos_token_ids"]),
            # An older replica sends neither.
            pooling=Pooling.from_json(facts["pooling"]) if facts.get("pooling") else None,
            adapter=Adapter(flags.served_names[0], facts["adapter"], ()) if facts.get("adapter") else None,
            **{name: facts[name] for name in _MODEL_FIELDS},
        )
        settings, config = json.loads(message.tokenizer_settings_json), json.loads(model.config_json)
        has_side = settings["image_side"] is not None
        side = SIDES[config["model_type"]](config, settings["image_side"]) if has_side else None
        tokenizer = Tokenizer(_pretrained(message.tokenizer_json, settings), side, flags)
        # This compiles the template, which a gateway runs on its event loop for short chats.
        with contextlib.suppress(InvalidRequestError):
            tokenizer.write_chat(Conversation([Message("user", "Hi")]))
        return ModelText(flags, model, tokenizer)
    # tokenizers raises a bare Exception.
    except Exception as error:
        raise ConfigError(
            f"Cannot read the replica's model ({type(error).__name__}: {first_line(error)}); if the replica has a "
            "later version of Phalanx, upgrade this gateway."
        ) from None


def _tokenizer_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "chat_template": tokenizer.pretrained.chat_template,
        "special_tokens": tokenizer.pretrained.special_tokens_map,
        "encode_special_tokens": tokenizer.backend.encode_special_tokens,
        # A side writes part of each prompt even when images are turned off.
        "image_side": tokenizer.image_side.settings if tokenizer.image_side else None,
    }


def _pretrained(serialized: str, settings: dict[str, Any]) -> Any:
    from transformers import PreTrainedTokenizerFast

    tokens, usual = settings["special_tokens"], PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES
    pretrained: Any = PreTrainedTokenizerFast(
        tokenizer_object=Backend(BPE()),
        extra_special_tokens={name: token for name, token in tokens.items() if name not in usual},
        **{name: token for name, token in tokens.items() if name in usual},
    )
    # The constructor adds tokens to the back end that it is given, and may replace its post-processor.
    pretrained._tokenizer = backend = Backend.from_str(serialized)
    backend.encode_special_tokens = settings["encode_special_tokens"]
    pretrained.chat_template = settings["chat_template"]
    return pretrained
