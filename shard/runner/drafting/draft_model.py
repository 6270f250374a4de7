"""A small model of its own, as a drafter."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.formats import rope_config
from phalanx.formats.text_config import text_config
from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.ops import Ops
from phalanx.protos import MAX_GUESSING_STEP
from phalanx.protos import shard_pb2 as pb
from phalanx.shard import models
from phalanx.shard.held.manifest import Manifest
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.models.tower import pass_over_tower
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.draft_source import draft_files
from phalanx.shard.weights.quantization.scheme import read_scheme

MOST_CATCH_UP = 512
"""The most tokens that one step computes for lanes that are behind."""


def has_draft_model(wanted: pb.Slice) -> bool:
    return wanted.HasField("drafter") and not wanted.drafter.is_head


@contextlib.contextmanager
def naming_the_draft_model(wanted: pb.Slice) -> Iterator[None]:
    """The loader's errors speak of "the model", which a user would take for the one that is served."""
    try:
        yield
    except ConfigError as error:
        raise type(error)(f"The draft model {wanted.drafter.model!r} cannot be used. {error}") from None


def describe_draft_model(wanted: pb.Slice) -> Architecture:
    """Refuses what the config alone rules out. transformers' code cannot be replayed, so it is too slow to draft."""
    with naming_the_draft_model(wanted):
        model = models.describe(wanted.drafter.config_json)
        read_scheme(json.loads(wanted.drafter.config_json), wanted.drafter.quantization)
    return model


def drafter_slice(wanted: pb.Slice) -> pb.Slice:
    """The drafter's own files and limits, on the same rank and device. Its sequences are its lanes."""
    (own := pb.Slice()).CopyFrom(wanted)
    own.ClearField("drafter")
    own.max_num_seqs, own.max_model_len = wanted.drafter.lanes, min(wanted.drafter.lane_tokens, wanted.max_model_len)
    if not (0 < own.max_num_seqs <= MAX_GUESSING_STEP and own.max_model_len):
        raise ConfigError(f"A drafter needs from 1 to {MAX_GUESSING_STEP} lanes, each with room for some tokens.")
    if has_draft_model(wanted):
        for name in ("model", "revision", "folder", "config_json", "quantization", "image_settings"):
            own.ClearField(name)
        own.MergeFrom(draft_files(wanted))
        own.quantization = wanted.drafter.quantization
        own.max_model_len = min(own.max_model_len, rope_config.max_positions(text_config(json.loads(own.config_json))))
        own.max_num_batched_tokens = MOST_CATCH_UP + 2 * MAX_GUESSING_STEP
    return own


class DraftModel:
    """Implements `Drafter`. It shares the model's back end."""

    def __init__(
        self, wanted: pb.Slice, weights: Checkpoint | Manifest, ops: Ops, specimens: Specimens | None = None
    ) -> None:
        model, own = describe_draft_model(wanted), drafter_slice(wanted)
        scheme = read_scheme(config := json.loads(own.config_json), own.quantization)
        # That setting belongs to the back end, so it would change the served model's arithmetic too.
        scheme = scheme and replace(scheme, fp8_inputs=False)
        limits = own.max_model_len, scheme, own.max_num_batched_tokens
        self.decoder = decoder = Decoder(model, weights, ops, own.rank, own.size, *limits, specimens, own.gathers)
        self.cache_plan, self.state_specs, self.rope = decoder.cache_plan, decoder.state_specs, decoder.rope
        self.logits = decoder.logits
        first = text_config(config).get("bos_token_id")
        self.first_token = first if isinstance(first, int) and first >= 0 else None
        if isinstance(weights, Checkpoint) and own.rank == 0:
            pass_over_tower(weights, config)
            weights.refuse_unread()

    def forward(self, token_ids: Tensor, hidden: Tensor | None, context: StepContext, rows: Tensor | None) -> Tensor:
        return self.decoder.forward(token_ids, context, rows)
