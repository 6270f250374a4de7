"""What the scheduler knows about the model."""

from dataclasses import dataclass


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
