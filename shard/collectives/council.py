"""How the ranks of a join decide together. They talk over NCCL, never through the candidate that they judge."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from phalanx.errors import first_line
from phalanx.shard.collectives.group import Group, GroupAbortedError, PeerLostError

_POLL_S = 0.0002
_REASON_BYTES = 256


class Objection(Exception):
    """Every rank raises this at the same point, with the reason of the lowest rank that could not go on."""


class Council:
    """All ranks must make the same calls. Every wait ends with the group's abort."""

    def __init__(self, group: Group, device: torch.device, gather: Callable[[Tensor], Sequence[Tensor]]) -> None:
        self.group, self.device, self._gather = group, device, gather

    def wait(self) -> None:
        """Returns once the device is idle."""
        while not torch.cuda.current_stream(self.device).query():
            self.group.check()
            time.sleep(_POLL_S)
        # An aborted collective ends with garbage.
        self.group.check()

    def share(self, message: bytes) -> list[bytes]:
        """Every rank's message. All have one length, which is a multiple of 4."""
        self.wait()
        parts = self._gather(torch.frombuffer(bytearray(message), dtype=torch.int32).to(self.device))
        self.wait()
        return [part.cpu().numpy().tobytes() for part in parts]

    def all_do(self, action: Callable[[], object]) -> None:
        """Runs the action on each rank, and raises an Objection on all if it failed on any."""
        reason = ""
        try:
            action()
        except (GroupAbortedError, PeerLostError):
            raise
        except Exception as error:
            # If the device itself is broken, its next use says so.
            reason = first_line(error)
        sent = reason.encode(errors="replace")[:_REASON_BYTES].ljust(_REASON_BYTES, b"\0")
        for rank, heard in enumerate(self.share(sent)):
            if text := heard.rstrip(b"\0").decode(errors="replace"):
                raise Objection(f"on rank {rank}, {text}")
