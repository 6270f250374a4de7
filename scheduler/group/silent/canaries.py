"""What each rank's canary must give, and which ranks and GPUs have given something else."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.group.faults import Cause, Fault
from phalanx.scheduler.group.members.shard_view import ShardView

_WRONG_RESULTS_TO_BAR = 2
_DEVICES_TO_OUTVOTE = 2
_INTERVALS_TO_PROVE = 30
"""Weights from an earlier run may be damaged already, and a pass over large ones takes several intervals."""


class CanarySetup(NamedTuple):
    """All that may change the bits of a rank's canary without a fault. The type never changes."""

    rank: int
    size: int
    kernels: Hashable
    hardware: Hashable
    weights: int = 0


def setup_of(wanted: pb.Slice, status: pb.WorkerStatus, tuning: pb.Tuning) -> CanarySetup:
    machine = status.machine
    chosen = frozenset(
        (case, each.largest, each.candidate) for case, choice in tuning.choices.items() for each in choice.ranges
    )
    kernels = frozenset(wanted.fallbacks), chosen, frozenset(tuning.passed_over), frozenset(machine.versions.items())
    hardware: Hashable = wanted.instruction_set
    if wanted.gpu:
        hardware = machine.gpu_names.get(wanted.gpu)
    elif wanted.reference_kernels or status.uses_transformers or status.has_inexact_fallback:
        # torch picks its own instructions, and divides its sums among its threads.
        hardware = machine.processor, tuple(machine.instruction_sets), wanted.threads
    return CanarySetup(wanted.rank, wanted.size, kernels, hardware)


@dataclass
class _Digest:
    value: bytes
    proven_at: float
    """When checksums will have vouched for the weights that gave `value`."""
    passed_at: float = 0
    devices: set[str] = field(default_factory=set)
    """The GPUs, or the machines of CPU shards, that have computed `value`."""
    dissent: list[tuple[str, bytes]] = field(default_factory=list)
    """Each other result, with its device."""


class Canaries:
    """The first result of each setup is the record.

    New workers that agree with each other do not overturn a record, because a device that has gone bad can give every
    worker the same wrong bits. Only other devices do.
    """

    def __init__(self, interval_s: float) -> None:
        self.setups: list[CanarySetup] = []
        """For each rank of the group that joined last."""
        self._interval_s = interval_s
        self._records: dict[CanarySetup, _Digest] = {}
        self._wrong_results = Counter[str]()

    @property
    def barred_devices(self) -> set[str]:
        """One wrong result may be a passing upset, and two are not."""
        return {device for device, count in self._wrong_results.items() if count >= _WRONG_RESULTS_TO_BAR}

    def judge(
        self, digests: Sequence[bytes], members: Sequence[ShardView], now: float, weights: int = 0
    ) -> Fault | None:
        """A digest is empty if its rank cannot promise the same bits twice."""
        details: dict[int, str] = {}
        for rank, (joined, digest, member) in enumerate(zip(self.setups, digests, members, strict=True)):
            if not digest:
                continue
            setup = joined._replace(weights=weights)
            is_fresh = member.beat.worker.weights_origin == pb.WEIGHTS_ORIGIN_FILES
            proven_at = now if is_fresh else now + _INTERVALS_TO_PROVE * self._interval_s
            record = self._records.setdefault(setup, _Digest(digest, proven_at))
            device = member.gpu or member.beat.worker.machine.host_id
            if digest == record.value:
                record.passed_at = now
                record.devices.add(device)
            else:
                details[rank] = self._dissent(setup, digest, device, now)
        if not details:
            return None
        rank, *others = details
        also = f"; the canary of rank {', '.join(map(str, others))} differs too" if others else ""
        return Fault(Cause.WRONG_RESULT, rank, details[rank] + also, other_ranks=tuple(others))

    def doubt(self, rank: int, size: int) -> None:
        """The slice's weights are damaged. Forgets the records that may have been made after the damage."""
        for setup, record in list(self._records.items()):
            if (setup.rank, setup.size) == (rank, size) and record.passed_at < record.proven_at:
                del self._records[setup]

    def forget(self, weights: int) -> None:
        """That set of weights has been freed."""
        self._records = {setup: record for setup, record in self._records.items() if setup.weights != weights}

    def pardon(self, devices: Collection[str]) -> None:
        for device in devices:
            self._wrong_results.pop(device, None)

    def _dissent(self, setup: CanarySetup, digest: bytes, device: str, now: float) -> str:
        record = self._records[setup]
        detail = f"its canary gave {digest.hex()[:16]}, and the record has {record.value.hex()[:16]}"
        record.dissent.append((device, digest))
        self._wrong_results[device] += 1
        agreeing = [other for other, found in record.dissent if found == digest]
        voters = set(agreeing) - record.devices
        if len(record.devices) == 1 and len(voters) >= _DEVICES_TO_OUTVOTE:
            self.pardon(voters)
            self._wrong_results.update(dict.fromkeys(record.devices, _WRONG_RESULTS_TO_BAR))
            self._records[setup] = _Digest(digest, now, now, voters)
            return f"{detail}; two devices now agree against {min(record.devices)}, so theirs is the new record"
        if len(agreeing) > 1:
            return f"{detail}; an earlier worker gave the same, so the device or the record is wrong"
        return f"{detail}, so it computes wrongly"
