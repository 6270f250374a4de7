"""`phalanx bench serve`: load on a server that is already running."""

import asyncio
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phalanx.bench.callers import Caller, Trace, grpc_caller, openai_caller
from phalanx.bench.results import percentiles
from phalanx.bench.summary import span_s, summarise
from phalanx.errors import ConfigError, UnavailableError
from phalanx.host.flags import flag
from phalanx.net.api_keys import VLLM_KEY_VARIABLE, first_key, key_words

_WORDS = (  # noqa: SIM905
    "time year people way day man thing woman life child world school state family student group country problem hand "
    "part place case week company system program question work government number night point home water room mother "
    "area money story fact month lot right study book eye job word business issue side kind head house service friend"
).split()


@dataclass(frozen=True)
class Load:
    base_url: str | None = flag(None, "any OpenAI-compatible server (default: http://127.0.0.1:8000)")
    address: str | None = flag(None, "in place of that, the gRPC HOST:PORT of a Phalanx server")
    api_key: tuple[str, ...] = flag((), "the server's key", secret=True, fallback=VLLM_KEY_VARIABLE, split=key_words)
    chat: bool = flag(False, "send chats, not completions")
    input_len: int = flag(128, "words in each prompt, which for most tokenizers are a token each", minimum=1)
    output_len: int = flag(128, "tokens in each completion", minimum=1)
    num_prompts: int = flag(64, "requests in all", minimum=1)
    max_concurrency: int | None = flag(None, "the most that are open (default: 16, or with a rate no limit)", minimum=1)
    request_rate: float | None = flag(None, "Poisson arrivals, this many a second (default: at once)", minimum=1e-6)
    seed: int | None = flag(None, "repeats the prompts and arrivals, which a prefix cache will then know")
    output_json: str | None = flag(None, "a file for the results")


def random_prompt(rng: random.Random, words: int) -> str:
    return "".join(f" {word}" for word in rng.choices(_WORDS, k=words))


async def send(
    call: Caller, prompts: Sequence[str], output_len: int, concurrency: float, gaps_s: Sequence[float] = ()
) -> list[Trace]:
    """With gaps, arrivals keep to their timetable however slow the server is, and a wait for room counts as latency."""
    room, started = asyncio.Semaphore(int(min(concurrency, len(prompts)))), time.perf_counter()

    async def one(prompt: str, due_s: float | None) -> Trace:
        if due_s is not None:
            await asyncio.sleep(started + due_s - time.perf_counter())
        arrived_at = time.perf_counter()
        async with room:
            trace = await call(prompt, output_len)
        trace.sent_at = trace.sent_at if due_s is None else arrived_at
        return trace

    return await asyncio.gather(*itertools.starmap(one, itertools.zip_longest(prompts, itertools.accumulate(gaps_s))))


async def measure(load: Load, model: str | None) -> dict[str, Any]:
    if load.address and load.base_url:
        raise ConfigError("Give only one of --base-url and --address.")
    rng, key, rate = random.Random(load.seed), first_key(load.api_key), load.request_rate
    warm_up, *prompts = (random_prompt(rng, load.input_len) for _ in range(load.num_prompts + 1))
    gaps_s = [rng.expovariate(rate) for _ in prompts] if rate else []
    url = load.base_url or "http://127.0.0.1:8000"
    async with (
        grpc_caller(load.address, key, load.chat) if load.address else openai_caller(url, key, load.chat, model) as call
    ):
        if error := (await call(warm_up, 1)).error:
            raise UnavailableError(f"A first request to {load.address or url} failed: {error}")
        concurrency = load.max_concurrency or (math.inf if rate else 16)
        return _results(await send(call, prompts, load.output_len, concurrency, gaps_s))


def _results(traces: Sequence[Trace]) -> dict[str, Any]:
    errors = Counter(trace.error for trace in traces if trace.error)
    if not (done := [trace for trace in traces if not trace.error]):
        raise UnavailableError(f"Every request failed: {errors.most_common(1)[0][0]}")
    longer = [trace for trace in done if trace.output_tokens > 1]
    return summarise(done, span_s(traces)) | {
        "failed": errors.total(),
        "errors": dict(errors.most_common(5)),
        "prompt_tokens": sum(trace.prompt_tokens for trace in done),
        "time_per_output_token_s": percentiles(
            [(t.chunks_at[-1] - t.chunks_at[0]) / (t.output_tokens - 1) for t in longer]
        ),
    }
