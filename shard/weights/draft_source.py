"""Gives a worker the weights of its run's draft model."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from phalanx.formats import hub
from phalanx.host import pins
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.formats import ChangedError
from phalanx.shard.weights.source import Loaded, Source

T = TypeVar("T")


def draft_files(wanted: pb.Slice) -> pb.Slice:
    """The fields of a slice that find its draft model's files."""
    drafter = wanted.drafter
    return pb.Slice(
        model=drafter.model,
        revision=drafter.revision,
        folder=drafter.folder,
        config_json=drafter.config_json,
        load_format="dummy" if wanted.load_format == "dummy" else "auto",
        threads=wanted.threads,
    )


class DraftSource(Source):
    """They have a pin of their own. They change no token, so other files under their name are never refused."""

    def __init__(
        self,
        wanted: pb.Slice,
        identity: pb.Identity,
        downloading: hub.Progress | None = None,
        loading: hub.Progress = lambda done, total: None,
    ) -> None:
        """`wanted` and `identity` are the served model's."""
        own = pb.Identity(pin_key=pins.drafter_key(identity.pin_key))
        super().__init__(draft_files(wanted), own, downloading, loading)

    def load(self, build: Callable[[Checkpoint], T], digests_all: bool = False) -> Loaded[T]:
        if shared := self._shared_pin():
            with contextlib.closing(shared), contextlib.suppress(ChangedError):
                return self._load_steadily(shared, build, digests_all)
            # The pinned files have been written to, so their table of digests is of no use.
            self._identity.pin_key = b""
        return super().load(build, digests_all)
