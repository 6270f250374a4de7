"""One version of the weights, as one rank has loaded it."""

import json
from dataclasses import replace

from phalanx.formats.sentence_model import Pooling
from phalanx.kernels.checks.subject import Specimens, Subject
from phalanx.kernels.ops import Ops
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.held.manifest import Manifest
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.models.encoders.encoder import Encoder
from phalanx.shard.models.foreign.decoder import ForeignDecoder
from phalanx.shard.models.pooling.pooler import Pooler
from phalanx.shard.models.tower import Tower, pass_over_tower
from phalanx.shard.runner.drafting.draft_model import DraftModel
from phalanx.shard.runner.drafting.drafter import Drafter
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.quantization.scheme import read_scheme
from phalanx.vision import open_side

DRAFT_PREFIX = "draft/"
"""Starts the names of a draft model's parts in a manifest."""


class LoadedWeights:
    """It has no cache, stream or group, so it can be built while a runner serves with another version."""

    def __init__(
        self,
        wanted: pb.Slice,
        model: Architecture,
        checkpoint: Checkpoint | Manifest,
        ops: Ops,
        specimens: Specimens | None = None,
    ) -> None:
        self.slice, self.ops = wanted, ops
        scheme = read_scheme(config := json.loads(wanted.config_json or "{}"), wanted.quantization)
        self.decoder = (Encoder if model.encoder else ForeignDecoder if model.foreign_config else Decoder)(
            model,
            checkpoint,
            ops,
            wanted.rank,
            wanted.size,
            wanted.max_model_len,
            scheme,
            wanted.max_num_batched_tokens,
            specimens,
            wanted.gathers,
            with_head=wanted.drafter.is_head,
            with_adapters=bool(wanted.lora.slots) and not model.encoder,
        )
        self.tower: Tower | None = None
        if wanted.image_settings:
            self.tower = Tower(open_side(wanted.config_json, wanted.image_settings), checkpoint, scheme, ops)
        elif not isinstance(checkpoint, Manifest):
            pass_over_tower(checkpoint, config)
        self.pooler: Pooler | None = None
        if wanted.pooling_json:
            self.pooler = Pooler(Pooling.from_json(wanted.pooling_json), model, config, checkpoint, ops)
        self.draft_model: DraftModel | None = None

    @property
    def drafter(self) -> Drafter | None:
        return self.draft_model or self.decoder.head

    @property
    def weight_bytes(self) -> int:
        parts = self.decoder, self.pooler, self.draft_model.decoder if self.draft_model else None
        return sum(part.weight_bytes for part in parts if part)

    @property
    def held_parts(self) -> dict[str, object]:
        """What a manifest must have to stand in for the checkpoints."""
        parts = self.decoder.held_parts | {"tower": self.tower and self.tower.answers}
        parts["pooler"] = self.pooler and self.pooler.projections
        return parts | _of_draft_model(self.draft_model.decoder.held_parts if self.draft_model else {})

    @property
    def unheld_parts(self) -> dict[str, object]:
        """What `held_parts` refer to and each worker needs its own of."""
        drafts = self.draft_model.decoder.unheld_parts if self.draft_model else {}
        return self.decoder.unheld_parts | _of_draft_model(drafts)

    def load_draft_model(self, weights: Checkpoint | Manifest, specimens: Specimens | None = None) -> None:
        """For a slice that names one."""
        self.draft_model = DraftModel(self.slice, weights, self.ops, specimens)

    def subject(self, specimens: Specimens) -> Subject:
        """What the self-check should try, apart from the draft model."""
        subject = self.decoder.subject(specimens, self.slice.vocab_size)
        return replace(subject, pools=True) if self.pooler else subject


def _of_draft_model(parts: dict[str, object]) -> dict[str, object]:
    return {DRAFT_PREFIX + name: part for name, part in parts.items()}
