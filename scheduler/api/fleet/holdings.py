"""The weights and adapters that a replica keeps for one gateway.

A gateway prepares a call against what it was last told, and may move the call here from another replica. So all that a
link has offered stays loaded until the gateway releases it, even after an update or an unload.
"""

import contextlib
import time
from collections.abc import Iterable

from phalanx.errors import PhalanxError, UnavailableError
from phalanx.formats.peft import Adapter
from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.runtime.door import Door, Lease


class LinkHoldings:
    def __init__(self, door: Door, keep_s: float) -> None:
        """An adapter that has lost its name is kept for at most `keep_s`. The door has a like limit for a lease."""
        self._door, self._keep_s = door, keep_s
        self._current = ""
        self._leases: dict[str, Lease] = {}
        self._named: list[Adapter] = []
        self._adapters: dict[str, Adapter] = {}
        self._retired_at: dict[str, float] = {}
        """Both by digest."""
        self._told: object = None

    def news(self, weights_id: str) -> pb.Holdings | None:
        """`weights_id` is the one that the gateway is about to be told. None if nothing else has changed."""
        self._current, now, loaded = weights_id, time.monotonic(), self._door.weights_ids()
        self._drop_leases([each for each in self._leases if each not in loaded])
        if weights_id not in self._leases:
            with contextlib.suppress(PhalanxError):
                self._leases[weights_id] = self._door.hold_weights(weights_id)
        if (named := list(self._door.adapters().values())) != self._named:
            self._named, in_use = named, {adapter.digest: adapter for adapter in named}
            self._retired_at = {each: self._retired_at.get(each, now) for each in self._adapters if each not in in_use}
            self._adapters |= in_use
        self.release((), [digest for digest, since in self._retired_at.items() if now - since > self._keep_s])
        older, retired = [each for each in loaded if each != weights_id], list(self._retired_at)
        if (state := (older, named, retired)) == self._told:
            return None
        self._told = state
        listed = [pb.NamedAdapter(name=each.name, digest=each.digest) for each in named]
        return pb.Holdings(older_weights_ids=older, adapters=listed, retired_adapters=retired)

    def adapter(self, digest: str) -> Adapter:
        if not (found := self._adapters.get(digest)):
            raise UnavailableError(f"The request needs the adapter {digest[:16]}, which this replica lacks.")
        return found

    def release(self, weights_ids: Iterable[str], digests: Iterable[str]) -> None:
        """What has become current again stays."""
        self._drop_leases([each for each in weights_ids if each != self._current])
        for digest in digests:
            if self._retired_at.pop(digest, None) is not None:
                del self._adapters[digest]

    def close(self) -> None:
        self._drop_leases(list(self._leases))

    def _drop_leases(self, weights_ids: Iterable[str]) -> None:
        for weights_id in weights_ids:
            if lease := self._leases.pop(weights_id, None):
                lease.release()
