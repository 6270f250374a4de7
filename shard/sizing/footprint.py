"""What one rank would hold, found by loading its slice from an imagined checkpoint."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from phalanx.formats.sentence_model import Pooling
from phalanx.kernels.ops import Weight
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.spec import CachePlan
from phalanx.shard.models.adapters.slots import slot_bytes
from phalanx.shard.models.adapters.targets import AdapterTarget
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.blocks import Sublayer
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.models.encoders.encoder import Encoder
from phalanx.shard.models.foreign.decoder import ForeignDecoder
from phalanx.shard.models.load import WeightReader
from phalanx.shard.models.pooling.projections import read_projections
from phalanx.shard.models.rope import Rope
from phalanx.shard.models.rope_table import RopeTable
from phalanx.shard.models.tower import Tower
from phalanx.shard.runner.drafting.draft_model import (
    describe_draft_model,
    drafter_slice,
    has_draft_model,
    naming_the_draft_model,
)
from phalanx.shard.runner.drafting.passes import lane_bytes
from phalanx.shard.runner.inputs import most_samples
from phalanx.shard.sizing.counting import CountingOps, held_bytes
from phalanx.shard.sizing.forms import Form, Forms
from phalanx.shard.sizing.imagined import ImaginedCheckpoint, ImaginedMatrices
from phalanx.shard.weights.quantization.scheme import read_scheme
from phalanx.vision import open_side

_LIVE_HIDDEN_STATES = 6
"""The residual, a sublayer's input and output, a collective's buffer, and what the allocator has yet to reuse."""
_BYTES_PER_LOGIT = 12
"""The gathered logits, a float32 copy to sample from, and one for log-probabilities."""


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    """All that comes from the checkpoint: matrices, norms, routers, the image tower, a pooler and the drafter."""
    tower_bytes: int
    rope_bytes: int
    cache: CachePlan
    state_bytes: int
    step_bytes: int
    """An estimate of the largest step's activations and logits, which a load on a GPU measures."""
    lane_bytes: int = 0
    """The drafter's cache."""
    adapter_bytes: int = 0
    """The slots for LoRA adapters."""

    @property
    def loaded_bytes(self) -> int:
        return self.weight_bytes + self.rope_bytes

    @property
    def fixed_bytes(self) -> int:
        """All that a GPU holds beside its steps and the model's cache."""
        return self.loaded_bytes + self.lane_bytes + self.adapter_bytes


class _Measured(NamedTuple):
    modules: list[str]
    """Those that the layer read, after its prefix."""
    forms: list[Form | None]
    sublayers: list[Sublayer]
    size: int
    targets: list[AdapterTarget]


class _CountingReader(WeightReader):
    """Reads one layer of each kind, and counts it again for each later layer that is alike."""

    def __init__(self, reader: WeightReader, matrices: ImaginedMatrices) -> None:
        vars(self).update(vars(reader))
        self._matrices = self._imagined = matrices
        self.slicer = replace(reader.slicer, matrices=matrices)
        self.mlps = replace(reader.mlps, slicer=self.slicer)
        self._has_packed_output = matrices.is_packed(self._output)
        self._shares_embedding &= not self._has_packed_output
        self.repeated_bytes = 0
        self.tables: set[RopeTable] = set()
        self.rope_table = functools.partial(self._noted_table, reader.rope_table)
        self.rope_table(self.model.rope)
        self._measured: list[tuple[object, _Measured]] = []

    def output(self) -> Weight | None:
        """The loader would round the whole matrix to int8 by itself, and `Matrices` does so from one row."""
        if not self._rounds_dense:
            return super().output()
        part = self._output, self.model.embedding_rows, self.vocabularies[self._rank]
        return self._matrices.pack_whole(*self.slicer.by_rows([part], False))

    def layer(self, index: int) -> list[Sublayer]:
        spec, prefix, matrices = self.model.layers[index], self.prefix(index), self._imagined

        def forms(modules: list[str]) -> list[Form | None]:
            return [matrices.forms.of(prefix + module) for module in modules]

        targets = [] if self.slicer.targets is None else self.slicer.targets
        for other, earlier in self._measured:
            if other == spec and forms(earlier.modules) == earlier.forms:
                self.repeated_bytes += earlier.size
                targets += earlier.targets
                return list(earlier.sublayers)
        matrices.names_read.clear()
        first_target, sublayers = len(targets), super().layer(index)
        modules = [name.removeprefix(prefix) for name in set(matrices.names_read)]
        size = held_bytes(sublayers, apart_from=[table.cos_sin for table in self.tables])
        self._measured.append((spec, _Measured(modules, forms(modules), sublayers, size, targets[first_target:])))
        return list(sublayers)

    def _noted_table(self, table_of: Callable[[Rope], RopeTable], rope: Rope) -> RopeTable:
        self.tables.add(table := table_of(rope))
        return table


class _CountingDecoder(Decoder):
    ops: CountingOps

    def __init__(self, matrices: ImaginedMatrices, *arguments: Any, **options: Any) -> None:
        self._imagined: ImaginedMatrices | None = matrices
        super().__init__(*arguments, **options)

    def _balances_heads(self) -> bool:
        return not (self.ops.on_gpu or self.model.foreign_config)

    def _load(self, reader: WeightReader) -> None:
        assert self._imagined
        super()._load(counting := _CountingReader(reader, self._imagined))
        self._imagined = None
        tables = [table.cos_sin for table in counting.tables]
        self.rope_bytes = held_bytes(tables)
        self.held_bytes = held_bytes(self, apart_from=tables) + counting.repeated_bytes


class _CountingForeignDecoder(_CountingDecoder, ForeignDecoder):
    pass


class _CountingEncoder(_CountingDecoder, Encoder):
    pass


class Sizer:
    """Measures slices that differ from `wanted` only in their rank and size."""

    def __init__(self, model: Architecture, wanted: pb.Slice) -> None:
        config, is_dummy = json.loads(wanted.config_json), wanted.load_format == "dummy"
        self._model, self._wanted, self._ops = model, wanted, CountingOps(wanted)
        self._scheme = read_scheme(config, wanted.quantization)
        self._matrices = ImaginedMatrices(Forms({} if is_dummy else config), self._scheme, self._ops, is_dummy)
        self._footprints: dict[tuple[int, int], Footprint] = {}
        self._draft = Sizer(describe_draft_model(wanted), drafter_slice(wanted)) if has_draft_model(wanted) else None

    def measure(self, rank: int, size: int) -> Footprint:
        """Raises the ConfigError that a load of this slice would, if the config alone causes it."""
        if (rank, size) not in self._footprints:
            self._footprints[rank, size] = self._load(rank, size)
        return self._footprints[rank, size]

    def _load(self, rank: int, size: int) -> Footprint:
        wanted, kind = self._wanted, _CountingForeignDecoder if self._model.foreign_config else _CountingDecoder
        decoder = (_CountingEncoder if self._model.encoder else kind)(
            *(self._matrices, self._model, ImaginedCheckpoint(), self._ops, rank, size, wanted.max_model_len),
            scheme=self._scheme,
            max_step_tokens=wanted.max_num_batched_tokens,
            gathers=wanted.gathers,
            with_head=wanted.drafter.is_head,
            with_adapters=bool(wanted.lora.slots),
        )
        footprint = Footprint(
            weight_bytes=decoder.held_bytes + self._tower_bytes + self._pooler_bytes,
            tower_bytes=self._tower_bytes,
            rope_bytes=decoder.rope_bytes,
            cache=decoder.cache_plan,
            state_bytes=sum(spec.held_bytes for spec in decoder.state_specs.values()),
            step_bytes=self._step_bytes(size),
            adapter_bytes=wanted.lora.slots * slot_bytes(decoder.targets, self._ops.dtype, wanted.lora.max_rank),
        )
        if decoder.head:
            return replace(footprint, lane_bytes=lane_bytes(drafter_slice(wanted), decoder.head.cache_plan, 0))
        if not self._draft:
            return footprint
        with naming_the_draft_model(wanted):
            draft = self._draft.measure(rank, size)
        return replace(
            footprint,
            weight_bytes=footprint.weight_bytes + draft.weight_bytes,
            rope_bytes=footprint.rope_bytes + draft.rope_bytes,
            lane_bytes=lane_bytes(drafter_slice(wanted), draft.cache, draft.state_bytes),
        )

    @functools.cached_property
    def _tower_bytes(self) -> int:
        if not self._wanted.image_settings:
            return 0
        side = open_side(self._wanted.config_json, self._wanted.image_settings)
        return held_bytes(Tower(side, ImaginedCheckpoint(), None, self._ops))

    @functools.cached_property
    def _pooler_bytes(self) -> int:
        if not self._wanted.pooling_json:
            return 0
        pooling = Pooling.from_json(self._wanted.pooling_json)
        return held_bytes(read_projections(pooling, self._model, ImaginedCheckpoint(), self._ops))

    def _step_bytes(self, size: int) -> int:
        """A layer's activations are freed before the next layer, so the widest MLP decides."""
        model, wanted = self._model, self._wanted
        # An encoder's rank has whole matrices, and at worst all of a step's tokens.
        size = 1 if model.encoder else size
        widest = 3 * 4 * model.hidden_size // size
        for mlp in {layer.mlp for layer in model.layers if layer.mlp}:
            # Each of a token's experts gives a whole hidden state, however the model is split.
            choices = getattr(mlp, "choices", 1)
            widest = max(widest, choices * (3 * mlp.width // size + model.hidden_size))
        tokens = min(wanted.max_num_batched_tokens, wanted.max_num_seqs * wanted.max_model_len)
        activations = tokens * (_LIVE_HIDDEN_STATES * model.hidden_size + widest) * self._ops.activation_dtype.itemsize
        samples = 0 if model.encoder else min(most_samples(wanted), tokens)
        return activations + samples * model.embedding_rows * _BYTES_PER_LOGIT
