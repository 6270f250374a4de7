"""Open streams, and what each of them saw."""

import itertools
import random
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from phalanx.bench.deployment import Server, wait_for
from phalanx.client import Prompt
from phalanx.errors import PhalanxError

Call = tuple[Prompt, dict[str, Any]]
"""A prompt and its sampling parameters."""

_TOPICS = ("the sea", "a lighthouse", "bread", "Saturn", "a chess game", "rain", "an old map")
_TOKEN_IDS = range(32, 127)
_SETTINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "logprobs": 2},
    {"temperature": 0.7, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"temperature": 1, "min_p": 0.05, "stop": [" the zebra", ". Zoo"]},
)


def varied_calls(count: int, max_tokens: int) -> list[Call]:
    """Repeatable, and between them using every kind of state that a recovery must carry over."""
    return [
        (
            f"Story {n} is about {topic}. It begins:",
            {**settings, "seed": n, "max_tokens": max_tokens, "ignore_eos": True},
        )
        for n, topic, settings in zip(range(count), itertools.cycle(_TOPICS), itertools.cycle(_SETTINGS))
    ]


def long_calls(count: int, shared: int, own: int, max_tokens: int, first: int = 0) -> list[Call]:
    """The same, with prompts of token ids that begin alike. Another `first` gives other prompts."""
    rng = random.Random(first)
    start = rng.choices(_TOKEN_IDS, k=shared)
    calls = varied_calls(count, max_tokens)
    return [(start + rng.choices(_TOKEN_IDS, k=own), {"logprobs": 0} | settings) for _, settings in calls]


class Stream:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.token_ids: list[int] = []
        self.text = ""
        self.logprobs: list[float] = []
        self.finish_reason = ""
        self.times: list[float] = []
        """When each token came. Those of a run come together."""
        self.error: PhalanxError | None = None

    @property
    def ended(self) -> bool:
        return bool(self.finish_reason or self.error)

    @property
    def content(self) -> object:
        return self.token_ids, self.text, self.logprobs, self.finish_reason

    def longest_pause_s(self, since: float) -> float:
        return max((after - before for before, after in itertools.pairwise(self.times) if after > since), default=0)


class Streams:
    """Runs each call on a thread. With `repeat`, each starts again as it ends, until `finish`."""

    def __init__(self, server: Server, calls: Sequence[Call], repeat: bool = False) -> None:
        self.all = [Stream(call) for call in calls]
        self._client = server.client()
        self._repeat = repeat
        self._threads = [threading.Thread(target=self._run, args=(stream,), daemon=True) for stream in self.all]
        for thread in self._threads:
            thread.start()

    def wait_for_tokens(self, count: int = 1, since: float = 0, timeout_s: float = 1800) -> None:
        def each_has() -> bool:
            return all(stream.ended or sum(t > since for t in stream.times) >= count for stream in list(self.all))

        wait_for(each_has, "tokens", timeout_s)

    def finish(self, timeout_s: float = 1800) -> list[Stream]:
        self._repeat = False
        wait_for(lambda: not any(map(threading.Thread.is_alive, self._threads)), "the streams to end", timeout_s)
        return self.all

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._repeat = False
        self._client.close()

    def _run(self, stream: Stream) -> None:
        while True:
            prompt, sampling = stream.call
            try:
                for part in self._client.stream(prompt, **sampling):
                    stream.token_ids += part.token_ids
                    stream.text += part.text
                    stream.logprobs += [entry.logprob for entry in part.logprobs]
                    stream.times += [time.time()] * max(len(part.token_ids), 1)
                    stream.finish_reason = part.finish_reason
            except PhalanxError as error:
                stream.error = error
            except ValueError as error:
                # gRPC's answer when the streams were closed before this one began.
                stream.error = PhalanxError(str(error))
            if stream.error or not self._repeat:
                return
            self.all.append(stream := Stream(stream.call))


def undisturbed(server: Server, calls: Sequence[Call]) -> Callable[[Sequence[Stream]], dict[str, int]]:
    """Runs the calls, and returns a judge that counts how later runs of them differ."""
    with Streams(server, calls) as streams:
        expected = {repr(stream.call): stream.content for stream in streams.finish() if not stream.error}
    if len(expected) < len(calls):
        raise PhalanxError(f"A request failed with no fault: {next(s.error for s in streams.all if s.error)}")
    # On a GPU the last bits of a result depend on its batch, and a recovery changes the batches.
    exact = server.status()["device"] == "cpu"

    def judge(seen: Sequence[Stream]) -> dict[str, int]:
        counts = {"requests": len(seen), "failed": sum(not stream.finish_reason for stream in seen)}
        changed = sum(stream.content != expected[repr(stream.call)] for stream in seen if stream.finish_reason)
        return counts | ({"changed": changed} if exact else {})

    return judge
