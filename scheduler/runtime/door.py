"""All that the APIs can ask of the engine and the group."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from phalanx.formats.peft import Adapter
from phalanx.scheduler.engine.engine import Pooled, Started, Token
from phalanx.scheduler.group.placement import Placement
from phalanx.scheduler.model import Model
from phalanx.scheduler.request import Request
from phalanx.scheduler.runtime.control import Control
from phalanx.scheduler.telemetry.snapshot import Snapshot
from phalanx.scheduler.text.conversation import Conversation
from phalanx.scheduler.text.grammars.guides import Mask
from phalanx.scheduler.text.tokenizer import Tokenizer


class Served(NamedTuple):
    """Once the first group is ready, only `placement.weights_id` changes. It names the weights that new calls get."""

    model: Model
    placement: Placement
    tokenizer: Tokenizer


class Listener(Protocol):
    """Gets a request's outputs. The last is an error, a pooled vector, or a token with a finish reason."""

    def on_start(self, started: Started) -> None: ...

    def on_output(self, token: Token | Pooled | Exception, now: float) -> None:
        """`now` is a monotonic time."""

    def on_tokens(self, token_ids: Sequence[int], now: float) -> None:
        """Like `on_output` for each of one or more tokens that have neither log-probabilities nor a finish reason."""


class Lease(Protocol):
    """Keeps one set of weights loaded, from before a call's requests are made until the call ends."""

    @property
    def weights_id(self) -> str: ...

    def release(self) -> None:
        """It may be called more than once."""


class Intake(Protocol):
    """What a scheduler's door and a gateway's have in common."""

    @property
    def ready(self) -> bool: ...

    def served(self) -> Served:
        """Raises UnavailableError until the first group is ready."""

    def hold_weights(self, weights_id: str = "") -> Lease:
        """With no id, holds the weights that new calls get. Raises NotFoundError if no set has the id."""

    def adapters(self) -> Mapping[str, Adapter]:
        """Those that a call can name as its model."""

    def submit(self, request: Request, listener: Listener) -> None:
        """Queues the request, or raises. The caller must `cancel` it in the end, even if it has finished."""

    def cancel(self, requests: Iterable[Request]) -> None: ...


class Door(Intake, Protocol):
    """Leads to this process's own engine."""

    @property
    def admin(self) -> Control: ...

    def weights_ids(self) -> Sequence[str]:
        """The weights that new calls get, and then any older ones that open calls still use."""

    def guesses(self, request: Request) -> Sequence[int]:
        """The tokens that a step is trying after the last one that was delivered."""

    def set_mask(self, request: Request, mask: Mask) -> None:
        """What its grammar allows after the last token that was delivered."""

    def end_masks(self, request: Request) -> None:
        """None of its tokens needs a mask from now on."""

    def add_shard(self, address: str) -> None: ...

    def drain_shard(self, address: str) -> None:
        """Both begin a change or raise. Snapshots show how it goes."""

    def snapshot(self) -> Snapshot: ...


class MaskTerms(NamedTuple):
    """What the masks of a call follow from, besides its requests."""

    chat: Conversation | None
    separates: bool
    """Whether thought is set apart from the answer."""
    open_thoughts: Sequence[bool]
    """For each prompt, whether it leaves a thought open."""


Parcel = tuple[bytes, ...]
"""A prompt and its settings, in the form that a replica takes. The prompts of a call share some of the parts."""


@runtime_checkable
class Relay(Intake, Protocol):
    """Leads to other servers, which compute the masks themselves. A submitted request waits for `send`."""

    def pack(self, firsts: Sequence[Request], terms: MaskTerms) -> list[Parcel]:
        """Takes the first completion of each prompt. Thread-safe."""

    async def send(self, requests: Sequence[Request], parcels: Sequence[Parcel]) -> None:
        """Returns once each prompt has been accepted, or waits for a server to be ready. Raises a refusal."""
