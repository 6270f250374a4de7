"""What the KV mirror buys after a kill, and what it costs the rest of the time."""

import asyncio
import os
import random
import signal
import statistics
import time
from collections.abc import Iterator

from phalanx.bench import speed
from phalanx.bench.deployment import Deployment, Server
from phalanx.bench.faults.setting import Bench, Row, problems
from phalanx.bench.faults.streams import Streams
from phalanx.bench.faults.teardown import logged_at
from phalanx.scheduler.group.restarts import PROVEN_AFTER_STEPS

CASES = {
    "default": ((), [(4, 16), (16, 500)]),
    "long": ((), [(16, 2000)]),
    "no-standby": (("--standby", 0), [(4, 16)]),
    "no-mirror": (("--kv-mirror-memory-bytes", 0), [(16, 500)]),
}
"""Each with its flags, and its counts of streams and of tokens in a prompt."""

_LOADS = {
    "1 request": speed.Latency(input_len=8, output_len=32, num_iters=1, num_iters_warmup=0),
    "16 requests": speed.Latency(input_len=2, output_len=16, batch_size=16, num_iters=1, num_iters_warmup=0),
    "prefill": speed.Latency(input_len=256, output_len=1, num_iters=1, num_iters_warmup=0),
}


def table(bench: Bench) -> Iterator[Row]:
    """The longest pause after a kill, against the tokens in flight."""
    for case in filter(bench.setting.wants, CASES):
        flags, sizes = CASES[case]
        with Deployment() as deployment:
            server = deployment.serve(bench.model, "-tp", bench.size, *flags)
            server.wait_serving()
            for count, length in sizes:
                yield from ({"case": case, **row} for row in _kill_each_rank(server, count, length))


def _kill_each_rank(server: Server, count: int, length: int) -> Iterator[Row]:
    with server.client() as client:
        vocabulary = range(client.model_info().vocab_size)
    prompts = [random.choices(vocabulary, k=length) for _ in range(count)]
    for rank in range(len((status := server.status())["shards"])):
        server.wait_serving(standbys=len(status["standbys"]))
        with Streams(server, [(prompt, {"ignore_eos": True}) for prompt in prompts]) as streams:
            streams.wait_for_tokens(2)
            status = server.status()
            tokens = sum(length + len(stream.token_ids) for stream in streams.all)
            struck_at = time.time()
            os.kill(status["shards"][rank]["pid"], signal.SIGKILL)
            streams.wait_for_tokens(since=logged_at(server.logged(lifecycle="serve", epoch=status["epoch"] + 1)))
            pauses_s = [stream.longest_pause_s(struck_at) for stream in streams.all]
            resumed = server.logged(lifecycle="resume", epoch=status["epoch"] + 1)
            # Or the next kill would count as a failure in a row, and its recovery would back off.
            streams.wait_for_tokens(PROVEN_AFTER_STEPS, since=struck_at)
            yield {
                "rank": rank,
                "streams": count,
                "tokens_in_flight": tokens,
                "shortest_pause_s": min(pauses_s),
                "longest_pause_s": max(pauses_s),
                **{f"{phase}_s": float(seconds) for phase, seconds in resumed["phases_s"].items()},
                **{name: resumed[name] for name in ("kept_tokens", "recomputed_tokens")},
                "problems": problems(all_open=not any(stream.ended for stream in streams.all)),
            }


def cost(bench: Bench) -> Iterator[Row]:
    """Two servers take short turns, so that both meet the same noise. Pairs start in alternate order."""
    ratios: dict[str, list[float]] = {case: [] for case in _LOADS}
    for pair in range(bench.setting.runs or 4):
        with Deployment() as deployment:
            servers = {}
            for mirrors in (bool(pair % 2), not pair % 2):
                flags = () if mirrors else ("--kv-mirror-memory-bytes", 0)
                servers[mirrors] = deployment.serve(bench.model, "-tp", bench.size, "--standby", 0, *flags)
                servers[mirrors].wait_serving()
            for case, load in _LOADS.items():
                for turn in range(11):
                    rates = {mirrors: _rate(servers[mirrors], load) for mirrors in (bool(turn % 2), not turn % 2)}
                    ratios[case] += [rates[True] / rates[False]] if turn else []
    for case, found in ratios.items():
        low, median, high = statistics.quantiles(found)
        yield {"case": case, "turns": len(found), "with_over_without": median, "quartile_1": low, "quartile_3": high}


def _rate(server: Server, load: speed.Latency) -> float:
    return float(asyncio.run(speed.measure(load, server.address("grpc"), server.api_key))["total_tokens_per_s"])
