"""Mixed traffic, and a recovery under load."""

import asyncio
import itertools
import os
import random
import signal
import time
from collections.abc import Callable

from gpu_bench.shape import Shape
from phalanx.bench.deployment import Server
from phalanx.bench.faults.streams import Streams
from phalanx.client import AsyncClient

_WARM_UP_ROUNDS, _TIMED_ROUNDS, _MOST_ROUNDS = 3, 6, 20
"""In a round, as many requests end as the batch holds."""

_RECOVERY_LIMIT_S = 150


def mixed_tokens_per_s(server: Server, shape: Shape) -> float:
    """Output tokens at the clients, once the requests have fallen out of step with each other."""
    marks: list[tuple[float, int]] = []

    def after_round(number: int, tokens: int) -> bool:
        marks.append((time.perf_counter(), tokens))
        return number == _WARM_UP_ROUNDS + _TIMED_ROUNDS

    asyncio.run(_mix(server.address("grpc"), shape, after_round))
    (started, before), (ended, after) = marks[_WARM_UP_ROUNDS - 1], marks[-1]
    return (after - before) / (ended - started)


def during_mixed(server: Server, shape: Shape, begin: Callable[[], None], is_done: Callable[[], bool]) -> None:
    """Calls `begin` once the traffic is steady, and keeps it up until `is_done`, or for far longer than that needs."""

    def after_round(number: int, _: int) -> bool:
        if number == _WARM_UP_ROUNDS:
            begin()
        return is_done() or number == _MOST_ROUNDS

    asyncio.run(_mix(server.address("grpc"), shape, after_round))


async def _mix(address: str, shape: Shape, after_round: Callable[[int, int], bool]) -> None:
    """Keeps a batch of requests open. Their lengths differ, so each new prompt arrives while the others decode.

    `after_round` is given the round's number and the output tokens so far, and says whether to stop.
    """
    # The same lengths in every run, but new tokens, or the prefix cache would do the work.
    lengths = random.Random(0)
    requests = tokens = 0
    is_over = False

    async def one_after_another(client: AsyncClient) -> None:
        nonlocal requests, tokens, is_over
        while not is_over:
            prompt = random.choices(range(shape.vocabulary), k=lengths.randint(shape.input_len // 4, shape.input_len))
            wanted = lengths.randint(shape.output_len // 2, 3 * shape.output_len // 2)
            async for part in client.stream(prompt, max_tokens=wanted, temperature=0, ignore_eos=True):
                tokens += len(part.token_ids)
            requests += 1
            if not is_over and requests % shape.batch == 0:
                is_over = after_round(requests // shape.batch, tokens)

    async with AsyncClient(address, failover_s=0) as client:
        await asyncio.gather(*(one_after_another(client) for _ in range(shape.batch)))


def recovery_pause_s(server: Server, shape: Shape) -> float:
    """The longest wait between two tokens of any stream, when the worker is killed under a full batch."""
    calls = [
        (
            random.choices(range(shape.vocabulary), k=shape.input_len),
            # Unequal, so that there is no moment at which every stream is between two requests.
            {"max_tokens": 2 * shape.output_len + index, "temperature": 0, "ignore_eos": True},
        )
        for index in range(shape.batch)
    ]
    status = server.wait_serving(standbys=len(server.status()["standbys"]), timeout_s=_RECOVERY_LIMIT_S)
    epoch, worker = status["epoch"], server.worker(0)
    with Streams(server, calls, repeat=True) as streams:
        streams.wait_for_tokens(5, timeout_s=_RECOVERY_LIMIT_S)
        killed_at = time.time()
        os.kill(worker, signal.SIGKILL)
        serving = server.wait_serving(epoch + 1, timeout_s=_RECOVERY_LIMIT_S)
        seen = streams.finish()
    if broken := [stream for stream in seen if stream.error or len(stream.token_ids) != stream.call[1]["max_tokens"]]:
        raise RuntimeError(f"{len(broken)} of {len(seen)} streams did not survive the kill: {broken[0].error}")
    if serving["epoch"] != epoch + 1:
        raise RuntimeError("The recovery took more than one attempt.")
    pause_s = max(stream.longest_pause_s(killed_at) for stream in seen)
    # The quiet between the last token before the recovery and the first after it, whichever streams they belong to.
    times = sorted(at for stream in seen for at in stream.times)
    silence_s = max((after - before for before, after in itertools.pairwise(times) if after > killed_at), default=0)
    if not 0 < silence_s <= pause_s:
        raise RuntimeError("No stream was under way when the worker was killed, so there is no pause to report.")
    return pause_s
