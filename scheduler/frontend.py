"""What every API calls: text in, text out."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from phalanx import __version__
from phalanx.errors import PhalanxError, UnavailableError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.detokenizer import Detokenizer, StopStrings
from phalanx.scheduler.driver import Driver
from phalanx.scheduler.model import Model
from phalanx.scheduler.placement import Placement
from phalanx.scheduler.request import Limits, Request, Sampling, new_request
from phalanx.scheduler.text import Text

_INLINE_CHARACTERS = 2_000
_LONG_CHARACTERS = 200_000


@dataclass
class Delta:
    """What is new in a completion."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[pb.Logprobs] = field(default_factory=list)
    finish_reason: str = ""
    completion_tokens: int = 0
    """So far, in all."""
    cached_tokens: int = 0


class Frontend:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        # Huge prompts queue apart, so that they delay only each other.
        self._tokenizers = ThreadPoolExecutor(2, "tokenize"), ThreadPoolExecutor(1, "tokenize-long")

    @property
    def ready(self) -> bool:
        return self._driver.ready

    def served(self) -> tuple[Model, Placement, Text]:
        lifecycle, text = self._driver.lifecycle, self._driver.text
        if not (lifecycle.has_served and lifecycle.model and lifecycle.placement and text):
            raise UnavailableError(self._driver.engine.refusal)
        return lifecycle.model, lifecycle.placement, text

    async def encode(self, prompt: str) -> list[int]:
        _, _, text = self.served()
        return await self._tokenize(len(prompt), lambda: text.encode(prompt))

    async def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        _, _, text = self.served()
        # Never inline: a template is compiled on its first use.
        size = _INLINE_CHARACTERS + sum(len(message["content"]) + 32 for message in messages)
        return await self._tokenize(size, lambda: text.encode_chat(messages))

    def new_request(self, request_id: str, prompt: Sequence[int], sampling: Sampling) -> Request:
        model, placement, _ = self.served()
        limits = Limits(placement.max_model_len, model.vocab_size, model.eos_token_ids)
        return new_request(request_id, prompt, sampling, limits)

    async def generate(self, request: Request) -> AsyncGenerator[Delta]:
        """The last delta has a finish reason. Closing the generator cancels the request."""
        _, _, text = self.served()
        detokenizer, stops = Detokenizer(text, request.prompt), StopStrings(request.sampling.stop)
        sequence, outputs = self._driver.submit(request)
        try:
            delta = Delta()
            while not delta.finish_reason:
                output = await outputs.get()
                if isinstance(output, PhalanxError):
                    if delta.token_ids:
                        yield delta
                    raise output
                delta.token_ids.append(output.token_id)
                delta.completion_tokens += 1
                delta.cached_tokens = sequence.cached_tokens or 0
                if output.logprobs is not None:
                    delta.logprobs.append(output.logprobs)
                if output.finish_reason != "stop":
                    delta.text += stops.add(detokenizer.add(output.token_id))
                delta.finish_reason = "stop" if stops.found else output.finish_reason
                # A reader that has fallen behind gets all that it missed in one delta.
                if not delta.finish_reason and outputs.empty():
                    yield delta
                    delta = Delta(completion_tokens=delta.completion_tokens)
        finally:
            self._driver.release(sequence)
        delta.text += stops.held
        yield delta

    def status(self) -> dict[str, Any]:
        lifecycle, engine = self._driver.lifecycle, self._driver.engine
        fault, placement, pool = lifecycle.last_fault, lifecycle.placement, engine.batcher.pool
        return {
            "state": lifecycle.summary,
            "epoch": lifecycle.epoch.number,
            "model": self._driver.config.model,
            "version": __version__,
            "device": placement and placement.device,
            "dtype": placement and placement.dtype,
            "shards": [
                {"rank": rank, **member.describe(), "kernels": member.beat.worker.kernels or None}
                for rank, member in enumerate(lifecycle.roster.members)
            ],
            "standbys": [standby.describe() for standby in lifecycle.roster.standbys],
            "requests": {"running": len(engine.batcher.running), "waiting": len(engine.batcher.waiting)},
            "kv_blocks": {"used": pool.size - pool.free, "total": pool.size},
            "generated_tokens": engine.generated_tokens,
            "preemptions": engine.batcher.preemptions,
            "last_fault": fault and {"cause": fault.cause, "rank": fault.rank, "detail": fault.detail},
        }

    def close(self) -> None:
        for executor in self._tokenizers:
            executor.shutdown(wait=False, cancel_futures=True)

    async def _tokenize(self, characters: int, work: Callable[[], list[int]]) -> list[int]:
        if characters < _INLINE_CHARACTERS:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._tokenizers[characters > _LONG_CHARACTERS], work)
