"""Gives a worker the very weights that its scheduler names, or refuses."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from phalanx.errors import ConfigError
from phalanx.formats import hub
from phalanx.formats.sentence_model import Pooling
from phalanx.host import pins
from phalanx.host.pins import Pin, Stamp
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.weights.checkpoint import Checkpoint, DummyCheckpoint
from phalanx.shard.weights.files import NotHereError, find_module, find_weights
from phalanx.shard.weights.formats import ChangedError

T = TypeVar("T")


class Loaded(NamedTuple, Generic[T]):
    result: T
    weights_id: str
    stamps: list[Stamp]
    """Those of the files, which stayed the same for the whole of the load."""


class Source:
    def __init__(
        self,
        wanted: pb.Slice,
        identity: pb.Identity,
        downloading: hub.Progress | None = None,
        loading: hub.Progress = lambda done, total: None,
        is_update: bool = False,
    ) -> None:
        """Without `downloading`, only the files that this machine has are looked for."""
        self._wanted, self._identity, self._is_update = wanted, identity, is_update
        self._downloading, self._loading = downloading, loading
        self._modules = [m.folder for m in Pooling.from_json(wanted.pooling_json).dense] if wanted.pooling_json else []

    def load(self, build: Callable[[Checkpoint], T], digests_all: bool = False) -> Loaded[T]:
        """`build` must copy what it keeps. It is called again if the files change under it."""
        if self._wanted.load_format == "dummy":
            return Loaded(build(DummyCheckpoint(self._loading)), self._weights_id(b"dummy"), [])
        try:
            return (self._load_again if self._identity.weights_id else self._load_first)(build, digests_all)
        except ChangedError as error:
            if not (began_with := self._identity.weights_id):
                raise ConfigError(f"The weights are being changed: {error}. Start again once that is over.") from None
            if self._is_update:
                advice = "Save each checkpoint as new files, and update the weights again."
                raise ConfigError(f"The update had the weights {began_with}, and now {error}. {advice}") from None
            advice = "Put the old files back, or restart the server."
            raise ConfigError(f"The server began with the weights {began_with}, and now {error}. {advice}") from None

    def identify(self) -> str:
        """For an update: pins and digests the files, and returns their `weights_id`.

        If another rank or an earlier attempt has pinned them, that pin counts, because the folder may be gone by now.
        """
        if not (pin := self._shared_pin()):
            pin = Pin.open(self._find())
            if self._identity.pin_key and not pins.offer(self._identity.pin_key, pin):
                pin = self._shared_pin() or pin
        with contextlib.closing(pin):
            try:
                return self._load_steadily(pin, lambda _: None, digests_all=False).weights_id
            except ChangedError as error:
                raise ConfigError(f"The weights are being changed: {error}. Try again once that is over.") from None

    def prepare(self) -> None:
        """For a standby: sees that its machine has a pin, so that a recovery digests no more than one slice."""
        if shared := self._shared_pin():
            shared.close()
        else:
            self.load(lambda _: None, digests_all=True)

    def verify(self, stamps: list[Stamp]) -> None:
        """Raises what a load would. `stamps` are from this worker's last load, and spare it reading unchanged files."""
        if shared := self._shared_pin():
            with contextlib.closing(shared):
                if shared.stamps == stamps:
                    return
        try:
            self.load(lambda _: None, digests_all=True)
        except NotHereError:
            # A load would download them, and the hub's commit fixes their contents.
            if not self._wanted.revision:
                raise

    def adopt(self, stamps: list[Stamp]) -> bool:
        """For a first load. Whether the model's name still leads to the unchanged files that had these stamps.

        If so it pins them, as a load would.
        """
        if self._wanted.load_format == "dummy":
            return True
        with contextlib.suppress(ConfigError), contextlib.closing(Pin.open(self._find())) as pin:
            if pin.stamps == stamps:
                if self._identity.pin_key:
                    pins.offer(self._identity.pin_key, pin)
                return True
        return False

    def _load_first(self, build: Callable[[Checkpoint], T], digests_all: bool) -> Loaded[T]:
        """Each rank opens its own files, so that the scheduler finds out if they differ from another rank's."""
        with contextlib.ExitStack() as cleanup:
            pin = cleanup.enter_context(contextlib.closing(Pin.open(self._find())))
            if self._identity.pin_key and not pins.offer(self._identity.pin_key, pin) and (other := self._shared_pin()):
                cleanup.callback(other.close)
                pin = other if other.inodes == pin.inodes else pin
            return self._load_steadily(pin, build, digests_all)

    def _load_again(self, build: Callable[[Checkpoint], T], digests_all: bool) -> Loaded[T]:
        """From the pin. If there is none, or its files have been written to, from whatever now has their names."""
        spoiled, problem = None, ""
        if shared := self._shared_pin():
            with contextlib.closing(shared):
                try:
                    return self._load_steadily(shared, build, digests_all)
                except ChangedError as error:
                    spoiled, problem = shared.inodes, str(error)
        try:
            pin = Pin.open(self._find())
        except ConfigError:
            if problem:
                raise ChangedError(problem) from None
            raise
        with contextlib.closing(pin):
            if pin.inodes == spoiled:
                raise ChangedError(problem)
            loaded = self._load_steadily(pin, build, digests_all=True)
            # Only now, since a pin of the wrong files would outlast their correction.
            pins.offer(self._identity.pin_key, pin)
            return loaded

    def _load_steadily(self, pin: Pin, build: Callable[[Checkpoint], T], digests_all: bool) -> Loaded[T]:
        """A write between a piece's digest and its use would go unseen, so the files must be still meanwhile.

        Renaming, deleting or touching a file changes its stamp too. So the first change only causes a second try.
        """
        for is_retry in (False, True):
            stamps = pin.stamps
            result, weights_id = self._load_once(pin, build, digests_all or is_retry)
            if pin.stamps == stamps:
                return Loaded(result, weights_id, stamps)
            del result
        raise ChangedError(f"the files in {pin.paths[0].parent} keep changing while they are read")

    def _load_once(self, pin: Pin, build: Callable[[Checkpoint], T], digests_all: bool) -> tuple[T, str]:
        expected = self._identity.weights_id
        try:
            checkpoint = Checkpoint(pin, self._loading, max(self._wanted.threads, 1), self._modules)
        except ConfigError as error:
            raise (ChangedError(str(error).rstrip(".")) if expected else error) from None
        with contextlib.closing(checkpoint.digests) as digests:
            if digests_all:
                digests.cover_all()
            result = build(checkpoint)
            weights_id = self._weights_id(checkpoint.digest())
        if expected not in ("", weights_id):
            raise ChangedError(f"the files in {pin.paths[0].parent} give {weights_id}")
        return result, weights_id

    def _find(self) -> list[Path]:
        wanted = self._wanted
        named = json.loads(wanted.config_json or "{}").get("transformers_weights")
        paths = find_weights(wanted.model, wanted.revision, wanted.folder, wanted.load_format, self._downloading, named)
        place = wanted.model, wanted.revision, paths[0].parent
        return paths + [find_module(*place, module, self._downloading) for module in self._modules]

    def _shared_pin(self) -> Pin | None:
        return pins.fetch(self._identity.pin_key) if self._identity.pin_key else None

    def _weights_id(self, tensors_digest: bytes) -> str:
        return hashlib.sha256(self._identity.settings_digest.encode() + tensors_digest).hexdigest()[:32]
