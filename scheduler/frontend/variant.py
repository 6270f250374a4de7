"""What a call runs on: one set of weights, and perhaps an adapter."""

from collections.abc import Iterable
from typing import NamedTuple

from phalanx.errors import NotFoundError
from phalanx.formats.peft import Adapter

_DIGEST_DIGITS = 16


class ModelVariant(NamedTuple):
    weights_id: str
    """Of the base model alone."""
    adapter: Adapter | None = None

    @property
    def id(self) -> str:
        return public_id(self.weights_id, self.adapter)


def public_id(weights_id: str, adapter: Adapter | None) -> str:
    """What responses give as their weights_id. It covers the adapter, so that no stream is resumed on another."""
    return f"{weights_id}+{adapter.digest[:_DIGEST_DIGITS]}" if adapter else weights_id


def base_id(public: str) -> str:
    return public.partition("+")[0]


def no_such_model(asked: str, names: Iterable[str]) -> NotFoundError:
    return NotFoundError(f"The model {asked[:200]!r} does not exist; this server has {', '.join(names)}.", "model")


def no_such_weights(asked: str, weights_ids: Iterable[str]) -> NotFoundError:
    return NotFoundError(
        f"The request needs the weights {asked[:100]}, and this server has {', '.join(weights_ids)}: another model, "
        "or another version of it.",
        "weights_id",
    )
