"""A gateway's requests while replicas run them. With its tokens so far, a request can go on anywhere."""

import asyncio
from array import array
from dataclasses import dataclass, field

from phalanx.gateway.routing.events import Flight
from phalanx.protos import shard_pb2
from phalanx.scheduler.request import Request
from phalanx.scheduler.runtime.door import Listener, Parcel


class Handover:
    """Holds a call back until its answer is known to begin well, since an HTTP status cannot be taken back."""

    def __init__(self, prompts: int) -> None:
        self._left = prompts
        self._error: Exception | None = None
        self._is_over = asyncio.Event()

    def count_one(self) -> None:
        self._left -= 1
        if not self._left:
            self._is_over.set()

    def refuse(self, error: Exception) -> None:
        self._error = self._error or error
        self._is_over.set()

    async def wait(self) -> None:
        await self._is_over.wait()
        if self._error:
            raise self._error


@dataclass(slots=True, eq=False)
class RemoteCompletion:
    request: Request
    listener: Listener
    output: "array[int]"
    """All that its listener has been given, after the tokens that its caller resumed from."""
    prompt: "RemotePrompt"
    number: int = 0
    """Its number on the link that runs it, or 0."""
    has_finished: bool = False

    @property
    def new_tokens(self) -> int:
        return len(self.output) - len(self.request.resumed)


@dataclass(eq=False)
class RemotePrompt:
    """The completions of one prompt, which are placed, refused and moved together."""

    flight: Flight
    """What the dispatcher knows of it."""
    parcel: Parcel
    handover: Handover | None
    completions: list[RemoteCompletion] = field(default_factory=list)
    """Those that are still open."""
    address: str = ""
    number: int = 0
    """The replica that runs it, and the number that names its Submit there. Both are empty while it waits."""
    scores: list[shard_pb2.Logprobs] = field(default_factory=list)
    has_output: bool = False
    """If true, `scores` is whole, and is the listeners' to keep."""
    is_awaited: bool = True
    """Whether the replica that runs it has yet to give it a token."""

    def release_caller(self) -> None:
        """A replica has accepted it, or it waits for one."""
        if self.handover:
            self.handover.count_one()
            self.handover = None

    def fail(self, error: Exception, now: float) -> None:
        if self.handover:
            self.handover.refuse(error)
        # A listener cancels its whole call, which empties the list.
        for completion in list(self.completions):
            if completion in self.completions:
                completion.listener.on_output(error, now)
