"""GPU ranks on one machine send small messages through each other's memory, where that beats NCCL."""

import contextlib
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from phalanx.host.logs import log
from phalanx.kernels.cuda.peers import MAX_RANKS
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.contest import NCCL, ONE_SHOT, check_one_shot, race
from phalanx.shard.collectives.council import Council, Objection
from phalanx.shard.collectives.handover import Handover
from phalanx.shard.collectives.nccl import NcclGroup
from phalanx.shard.reporter import Findings

if TYPE_CHECKING:
    from phalanx.kernels.cuda.peers.inboxes import Inboxes
    from phalanx.kernels.cuda.peers.launches import OneShot

PATH = f"collectives/{ONE_SHOT}"
"""The all-reduce and the all-gather share their memory and protocol, so they are passed over together."""

_OPS = "all_reduce", "all_gather"


class OneShotGroup(NcclGroup):
    """NCCL carries everything until `choose`, and from then on whatever was not given to the one-shot kernels.

    Every rank must take the same way for a message. So the way depends only on the message's size and type, on what the
    scheduler told all ranks, and on votes.
    """

    def __init__(self, device: torch.device, rank: int, peers: Sequence[str], deterministic: bool = False) -> None:
        super().__init__(device, rank, peers, deterministic)
        self._inboxes: Inboxes | None = None
        self._one_shot: OneShot | None = None
        self._dtype = torch.float32
        self._ranges: dict[str, list[tuple[int, str]]] = {}

    def choose(self, dtype: torch.dtype, join: pb.Join, findings: Findings) -> None:
        assert not self._entered, "a graph may already hold a collective"
        self._dtype = dtype
        choices = {op: choice for op in _OPS if (choice := self._earlier_choice(op, join.group_choices))}
        untimed = [op for op in _OPS if join.may_time_group and self._case(op, self.size) not in join.group_choices]
        if self.size == 1 or PATH in join.tuning.passed_over or not (untimed or _wants_one_shot(choices)):
            return
        council = Council(self, self._device, self._all_gather)
        # NCCL's own first collective comes before the announcement, so that its faults are not blamed on the candidate.
        council.share(bytes(4))
        findings.checking(PATH)
        one_shot = None
        try:
            one_shot = self._connect(council)
            choices |= self._try(council, one_shot, untimed)
        except Objection as objection:
            self._drop_inboxes()
            log.info("NCCL carries all collectives, because the one-shot kernels cannot", reason=str(objection))
            # What a rank lacks may be there in the next group, but a wrong kernel stays wrong.
            if one_shot:
                findings.passed_over(PATH, str(objection))
        else:
            for op in untimed:
                findings.chose_for_group(self._case(op, self.size), choices[op])
            self._adopt(one_shot, choices)
        findings.checking("")
        # A rank that objected made fewer calls, and the watchdog would take it for the laggard ever after.
        self._entered = 1

    def all_reduce(self, x: Tensor) -> Tensor:
        if x.dtype in (self._dtype, torch.float32) and (one_shot := self._enter_one_shot("all_reduce", x.nbytes)):
            return one_shot.all_reduce(x)
        return super().all_reduce(x)

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        if one_shot := self._enter_one_shot("all_gather", len(x) * max(widths) * x.itemsize):
            return one_shot.all_gather(x, widths)
        return super().gather(x, widths)

    def all_gather(self, parts: Sequence[Tensor], widths: Sequence[int]) -> Tensor:
        if one_shot := self._enter_one_shot("all_gather", len(parts[0]) * max(widths) * parts[0].itemsize):
            return one_shot.all_gather(torch.cat(list(parts), 1) if len(parts) > 1 else parts[0], widths)
        return super().all_gather(parts, widths)

    def abort(self) -> None:
        # First, so that no caller takes the garbage of an ended wait for a result.
        self.aborted.set()
        if inboxes := self._inboxes:
            inboxes.abort()
        super().abort()

    def close(self) -> None:
        super().close()
        self._drop_inboxes()

    def _enter_one_shot(self, op: str, size_bytes: int) -> "OneShot | None":
        """The kernels, if they are to carry this message."""
        if not (one_shot := self._one_shot) or size_bytes > one_shot.most_bytes:
            return None
        if next((name for largest, name in self._ranges.get(op, ()) if size_bytes <= largest), NCCL) != ONE_SHOT:
            return None
        self._enter()
        return one_shot

    def _case(self, op: str, size: int) -> str:
        return f"{op} {size} ranks {str(self._dtype).removeprefix('torch.')}, by bytes"

    def _earlier_choice(self, op: str, known: Mapping[str, pb.Choice]) -> pb.Choice | None:
        """A group that has shrunk times nothing. A larger group's choice suits it, since fewer peers cost less."""
        cases = (self._case(op, size) for size in range(self.size, MAX_RANKS + 1))
        return next((known[case] for case in cases if case in known), None)

    def _connect(self, council: Council) -> "OneShot":
        """Maps every rank's inbox on every rank."""
        if self.size > MAX_RANKS:
            raise Objection(f"they take up to {MAX_RANKS} ranks")
        # Only a machine with a GPU is sure to have the driver's bindings.
        from phalanx.kernels.cuda.peers.inboxes import Inboxes, can_reach, gpu_uuid
        from phalanx.kernels.cuda.peers.launches import OneShot, load_kernels

        index, peers = self._device.index, [rank for rank in range(self.size) if rank != self.rank]
        inboxes = self._inboxes = Inboxes(index, self.rank, self.size)

        def check_reach() -> None:
            for rank in peers:
                if not can_reach(index, uuids[rank]):
                    raise LookupError(f"the GPU of rank {rank} is on another machine, hidden, or has no peer access")
            handover.listen()

        def offer() -> None:
            load_kernels(index, self._dtype).activate()
            descriptor = inboxes.create()
            try:
                for rank in peers:
                    handover.send(tokens[rank], descriptor)
            except ConnectionRefusedError:
                raise LookupError("another rank is in another network namespace") from None
            finally:
                os.close(descriptor)

        with contextlib.closing(Handover(self.rank, self.size)) as handover:
            tokens, uuids = council.share(handover.token), council.share(gpu_uuid(index))
            council.all_do(check_reach)
            # The vote that ends this step also shows that every inbox is cleared, and that no abort missed the flag.
            council.all_do(offer)
            council.all_do(lambda: inboxes.map_peers(handover.receive()))
        return OneShot(load_kernels(index, self._dtype), inboxes, self._deterministic)

    def _try(self, council: Council, one_shot: "OneShot", untimed: Sequence[str]) -> dict[str, pb.Choice]:
        """Every group checks, because its mappings are new. Only the first has ops to time."""
        assert self._inboxes
        abort, nccl_reduce, nccl_gather = self._inboxes.abort, super().all_reduce, super().all_gather
        council.all_do(lambda: check_one_shot(council, one_shot, abort, self._dtype, self._deterministic))
        candidates: dict[str, dict[str, Callable[[Tensor], Tensor]]] = {
            "all_reduce": {NCCL: nccl_reduce, ONE_SHOT: one_shot.all_reduce},
            "all_gather": {
                NCCL: lambda x: nccl_gather([x], [x.shape[1]] * self.size),
                ONE_SHOT: lambda x: one_shot.all_gather(x, [x.shape[1]] * self.size),
            },
        }
        choices = {op: race(council, candidates[op], self._dtype, one_shot.most_bytes) for op in untimed}
        # The KV cache is allocated next, and needs what the trials and their graphs took.
        torch.cuda.empty_cache()
        return choices

    def _adopt(self, one_shot: "OneShot", choices: Mapping[str, pb.Choice]) -> None:
        ranges = {op: [(each.largest, each.candidate) for each in choices[op].ranges] for op in sorted(choices)}
        log.info("Chose the collectives", rank=self.rank, by_bytes=ranges)
        if _wants_one_shot(choices):
            self._one_shot, self._ranges = one_shot, ranges
            self.variant = f":{zlib.crc32(repr(ranges).encode()):08x}"
        else:
            self._drop_inboxes()

    def _drop_inboxes(self) -> None:
        if inboxes := self._inboxes:
            # With the flag set no kernel waits for a peer, so neither does this.
            inboxes.abort()
            torch.cuda.current_stream(self._device).synchronize()
            self._inboxes = self._one_shot = None
            inboxes.close()


def _wants_one_shot(choices: Mapping[str, pb.Choice]) -> bool:
    return any(each.candidate == ONE_SHOT for choice in choices.values() for each in choice.ranges)
