"""The requests that one replica runs for this gateway."""

import itertools
import time
from collections.abc import Callable, Container, Iterable, Sequence

from phalanx.gateway.remote.streams import RemoteCompletion, RemotePrompt
from phalanx.gateway.remote.uploads import Uploads
from phalanx.protos import as_int64, shard_pb2
from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.engine.engine import Pooled, Started, Token


class ReplicaStreams:
    """Each start of a completion has a new number, so what a replica says of an earlier start is dropped."""

    def __init__(
        self, address: str, uploads: Callable[[], Uploads], on_first_token: Callable[[RemotePrompt], None]
    ) -> None:
        self.prompts: dict[int, RemotePrompt] = {}
        self._address = address
        self._completions: dict[int, RemoteCompletion] = {}
        self._numbers = itertools.count(1)
        self._uploads, self._on_first_token = uploads, on_first_token
        self._hearing = 0
        """The completion whose listener is being given tokens."""

    def start(self, prompt: RemotePrompt) -> None:
        head = pb.Submit()
        for completion in prompt.completions:
            completion.number = number = next(self._numbers)
            self._completions[number] = completion
            head.completions.add(
                number=number, seed=as_int64(completion.request.seed), resumed=completion.output.tobytes()
            )
        prompt.address, prompt.number, prompt.is_awaited = self._address, prompt.completions[0].number, True
        if not prompt.has_output:
            prompt.scores.clear()
        self.prompts[prompt.number] = prompt
        self._uploads().submit(prompt.number, (head.SerializeToString(), *prompt.parcel))

    def take_back(self, prompt: RemotePrompt) -> None:
        """Cancels what the replica still has of it."""
        for completion in prompt.completions:
            self.cancel(completion)
        self._uploads().withdraw(prompt.number)
        del self.prompts[prompt.number]
        prompt.address, prompt.number = "", 0

    def forget_all(self) -> None:
        """The link has ended, and with it all that the replica had."""
        for prompt in self.prompts.values():
            prompt.address, prompt.number = "", 0
        for completion in self._completions.values():
            completion.number = 0
        self.prompts.clear()
        self._completions.clear()

    def cancel(self, completion: RemoteCompletion) -> None:
        number, completion.number = completion.number, 0
        if self._completions.pop(number, None):
            # A listener that ends its completion at a token has found a stop string.
            completion.has_finished = number == self._hearing
            self._uploads().cancel(number, has_stopped=completion.has_finished)

    def deliver(self, message: pb.LinkResponse) -> None:
        """Its starts, scores and tokens."""
        for start in message.starts:
            # Usage counts what the cache saved before the first token. A later start also finds its own output cached.
            if (completion := self._completions.get(start.number)) and not completion.new_tokens:
                started = Started(start.looked_up_tokens, start.cached_tokens, completion.prompt.scores)
                completion.listener.on_start(started)
        for scores in message.scores:
            if (prompt := self.prompts.get(scores.number)) and not prompt.has_output:
                prompt.scores += map(shard_pb2.Logprobs.FromString, scores.logprobs)
        if message.numbers:
            self._deliver_tokens(message)

    def deliver_vector(self, vector: pb.Vector) -> RemoteCompletion | None:
        """Returns the completion that the vector has finished."""
        if completion := self._completions.pop(vector.number, None):
            completion.has_finished = True
            self._on_first_token(completion.prompt)
            completion.listener.on_output(Pooled(vector.values), time.monotonic())
        return completion

    def _deliver_tokens(self, message: pb.LinkResponse) -> None:
        now, running, details = time.monotonic(), self._completions, {each.index: each for each in message.details}
        numbers, token_ids = message.numbers[:], message.token_ids[:]
        for start, stop in stretches(numbers, details):
            if not (completion := running.get(number := numbers[start])):
                continue
            if (detail := details.get(start)) and detail.finish_reason:
                running.pop(number).has_finished = True
            completion.output.extend(own := token_ids[start:stop])
            (prompt := completion.prompt).flight.tokens += len(own)
            if prompt.is_awaited:
                prompt.is_awaited, prompt.has_output = False, True
                self._on_first_token(prompt)
            self._hearing = number
            if detail:
                logprobs = shard_pb2.Logprobs.FromString(detail.logprobs) if detail.HasField("logprobs") else None
                completion.listener.on_output(Token(own[0], logprobs, detail.finish_reason), now)
            else:
                completion.listener.on_tokens(own, now)
        self._hearing = 0


def stretches(numbers: Sequence[int], alone: Container[int]) -> Iterable[tuple[int, int]]:
    """Divides a message's tokens into stretches of one completion each. A token at a place in `alone` has its own."""
    starts = [
        place
        for place in range(len(numbers))
        if not place or numbers[place] != numbers[place - 1] or place in alone or place - 1 in alone
    ]
    return itertools.pairwise([*starts, len(numbers)])
