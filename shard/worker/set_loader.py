"""How a worker gets one set of weights: from those that it has, from those that its service holds, or from files."""

from collections.abc import Callable

from phalanx.formats import hub
from phalanx.host.logs import log
from phalanx.host.pins import Stamp
from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.ops import Ops
from phalanx.kernels.tuned import TunedOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.held import manifest
from phalanx.shard.held.chunks import CannotHoldError
from phalanx.shard.held.held_set import HeldSet, Provenance, chunk_source
from phalanx.shard.held.holding import Holding, set_name
from phalanx.shard.held.packer import ChunkPacker
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.runner.drafting.draft_model import has_draft_model, naming_the_draft_model
from phalanx.shard.runner.loaded_weights import DRAFT_PREFIX, LoadedWeights
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.draft_source import DraftSource
from phalanx.shard.weights.source import Source

FILE_FIELDS = "model", "revision", "folder", "load_format"
"""The fields of `Slice` in which two sets of one server may differ."""


def load_of(load: pb.Load, other: pb.WeightSet) -> pb.Load:
    """The same load, for another set."""
    (own := pb.Load()).CopyFrom(load)
    own.ClearField("other_sets")
    own.weights = other.number
    own.identity.CopyFrom(other.identity)
    for name in FILE_FIELDS:
        setattr(own.slice, name, getattr(other.files, name))
    return own


class SetLoader:
    def __init__(self, load: pb.Load, model: Architecture, on_damage: Callable[[], None]) -> None:
        """For the set that `load` describes first. `on_damage` is called from another thread."""
        self.name = set_name(load.slice, load.weights)
        self.provenance = Provenance("", "", [], is_checked=False, fp8_inputs=False)
        self.origin = pb.WEIGHTS_ORIGIN_FILES
        self.specimens: Specimens | None = None
        self.draft_specimens: Specimens | None = None
        self.gpu_bytes = 0
        """What the set takes outside torch's allocator."""
        self._load, self._model, self._on_damage = load, model, on_damage
        self._holding: Holding | None = None
        self._refusal = ""

    @property
    def is_sealed(self) -> bool:
        return self._holding is not None

    @property
    def damage(self) -> str:
        return holding.damage if (holding := self._holding) else ""

    @property
    def unheld_reason(self) -> str:
        return self._holding.problem if self._holding else self._refusal

    def is_for(self, load: pb.Load) -> bool:
        is_same_model = load.identity.weights_id in ("", self.provenance.weights_id)
        return is_same_model and self.name == set_name(load.slice, load.weights) and not self.damage

    def find(self, previous: "SetLoader | None", is_of_this_run: bool) -> None:
        """Takes the sealed set from `previous` if it suits, or else from the holders. Nothing is mapped yet."""
        if previous and previous.damage:
            log.warning(f"Reading the weights again. {previous.damage}")
        if not self._load.held_key or self._load.distrusts_weights:
            return
        if previous and self._suits(previous._holding, is_of_this_run):
            self._holding, previous._holding, self.origin = previous._holding, None, pb.WEIGHTS_ORIGIN_KEPT
        elif self._suits(found := Holding.fetch(self._load, self._on_damage), is_of_this_run=False):
            self._holding, self.origin = found, pb.WEIGHTS_ORIGIN_HELD
        elif found:
            found.held.close()
        if self._holding:
            self.provenance, self.gpu_bytes = self._holding.held.provenance, self._holding.held.gpu_bytes

    def map(self, ops: Ops) -> LoadedWeights:
        """Builds the weights around the sealed set. Raises CannotHoldError if its memory is lost."""
        assert self._holding
        load, parts = self._load, self._holding.held.open(ops.device)
        if isinstance(ops, TunedOps):
            ops.fp8_inputs = self.provenance.fp8_inputs
        weights = LoadedWeights(load.slice, self._model, parts, ops)
        if has_draft_model(load.slice):
            weights.load_draft_model(parts.under(DRAFT_PREFIX))
        if load.self_check or load.HasField("tuning"):
            self.specimens, self.draft_specimens = parts.get("specimens"), parts.under(DRAFT_PREFIX).get("specimens")
        return weights

    def read(
        self, ops: Ops, downloading: hub.Progress, loading: hub.Progress, tick: Callable[[], None], is_new: bool = False
    ) -> LoadedWeights | None:
        """Returns None if it has sealed the set. The writer then maps it too, and has just what a replacement would.

        The values of a set that `is_new` in an update are checked as they are read.
        """
        load, wanted, draft_stamps = self._load, self._load.slice, list[Stamp]()
        self.let_go()

        def build_draft(weights: LoadedWeights, checkpoint: Checkpoint) -> None:
            self.draft_specimens = Specimens() if self.specimens else None
            weights.load_draft_model(checkpoint, self.draft_specimens)

        def build(checkpoint: Checkpoint) -> tuple[LoadedWeights, ChunkPacker | None]:
            self.specimens = Specimens() if load.self_check or load.HasField("tuning") or load.held_key else None
            checkpoint.must_fit = ops.dtype if is_new else None
            ops.home = packer = ChunkPacker(ops.device, chunk_source) if load.held_key else None
            try:
                weights = LoadedWeights(wanted, self._model, checkpoint, ops, self.specimens)
                if has_draft_model(wanted):
                    with naming_the_draft_model(wanted):
                        draft_source = DraftSource(wanted, load.identity, downloading, loading)
                        draft_stamps[:] = draft_source.load(lambda files: build_draft(weights, files)).stamps
            finally:
                ops.home = None
            if wanted.rank == 0:
                checkpoint.refuse_unread(takes_images=bool(wanted.image_settings))
            return weights, packer

        # In a first load, ranks on other machines hash none of this machine's files, so this rank hashes the rest.
        digests_all = not load.identity.weights_id and 0 < load.local_ranks < wanted.size
        source = Source(wanted, load.identity, downloading, loading, is_update=bool(load.weights))
        (weights, packer), weights_id, stamps = source.load(build, digests_all)
        fp8_inputs, digest = isinstance(ops, TunedOps) and ops.fp8_inputs, load.identity.settings_digest
        self.provenance = Provenance(weights_id, digest, stamps, load.self_check, fp8_inputs, draft_stamps)
        if packer:
            self._seal(weights, packer, ops, tick)
        return None if self._holding else weights

    def renew(self, load: pb.Load) -> None:
        """Ends each load that has passed its checks. Only now may other workers find the set."""
        if self._holding:
            self._holding.renew(load)

    def let_go(self) -> None:
        self.specimens = self.draft_specimens = None
        self.origin, self.gpu_bytes = pb.WEIGHTS_ORIGIN_FILES, 0
        if holding := self._holding:
            holding.stop()
            holding.held.close()
            self._holding = None

    def _suits(self, holding: Holding | None, is_of_this_run: bool) -> bool:
        if not holding or holding.damage or holding.name != self.name:
            return False
        provenance, wanted, identity = holding.held.provenance, self._load.slice, self._load.identity
        if identity.weights_id:
            return identity.weights_id == provenance.weights_id
        # A new scheduler may mean new files under the old name.
        is_same_text = provenance.settings_digest == identity.settings_digest
        if is_of_this_run or not is_same_text:
            return is_same_text
        if has_draft_model(wanted) and not DraftSource(wanted, identity).adopt(list(provenance.draft_stamps)):
            return False
        return Source(wanted, identity).adopt(provenance.stamps)

    def _seal(self, weights: LoadedWeights, packer: ChunkPacker, ops: Ops, tick: Callable[[], None]) -> None:
        parts = dict(weights.held_parts)
        if isinstance(ops, TunedOps):
            parts |= {"specimens": self.specimens, DRAFT_PREFIX + "specimens": self.draft_specimens}
        try:
            held = HeldSet.seal(packer, manifest.describe(parts, packer, weights.unheld_parts), self.provenance, tick)
        except (CannotHoldError, OSError) as error:
            self._refusal = str(error)
        else:
            self._holding = Holding(held, self._load, False, self._on_damage)
            self.specimens = self.draft_specimens = None
        self.gpu_bytes = sum(len(chunk.data) for chunk in packer.chunks if not chunk.data.is_cpu)
