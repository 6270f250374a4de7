"""What held weights and the KV mirror buy after a kill, and what the mirror costs the rest of the time."""

import asyncio
import os
import random
import shutil
import signal
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from phalanx.bench import speed
from phalanx.bench.deployment import Deployment, Server
from phalanx.bench.faults.recover import verdict
from phalanx.bench.faults.setting import Bench, Row, problems
from phalanx.bench.faults.streams import Streams, undisturbed, varied_calls
from phalanx.bench.faults.teardown import logged_at
from phalanx.scheduler.group.restarts import PROVEN_AFTER_STEPS

CASES = {
    "default": ((), [(4, 16), (16, 500)]),
    "long": ((), [(16, 2000)]),
    "no-checkpoint": ((), [(16, 500)]),
    "no-standby": (("--standby", 0), [(4, 16)]),
    "no-mirror": (("--kv-mirror-memory-bytes", 0), [(16, 500)]),
}
"""Each with its flags, and its counts of streams and of tokens in a prompt."""
NEW_SCHEDULER = "new-scheduler"

LOADS = {
    "1 request": speed.Latency(input_len=8, output_len=32, num_iters=1, num_iters_warmup=0),
    "16 requests": speed.Latency(input_len=2, output_len=16, batch_size=16, num_iters=1, num_iters_warmup=0),
    "prefill": speed.Latency(input_len=256, output_len=1, num_iters=1, num_iters_warmup=0),
}


def table(bench: Bench) -> Iterator[Row]:
    """The longest pause after a kill, against the tokens in flight."""
    for case in filter(bench.setting.wants, CASES):
        flags, sizes = CASES[case]
        with Deployment() as deployment:
            links = _link_files(bench.model, deployment.folder / "model") if case == "no-checkpoint" else None
            server = deployment.serve(links or bench.model, "-tp", bench.size, *flags)
            server.wait_serving()
            if links:
                shutil.rmtree(links)
            for count, length in sizes:
                yield from ({"case": case, **row} for row in _kill_each_rank(server, count, length))
    if bench.setting.wants(NEW_SCHEDULER):
        yield from _restart_scheduler(bench)


def _link_files(model: str, folder: Path) -> Path:
    """A folder of links to the model's files, so that deleting it leaves the files themselves alone."""
    for path in Path(model).rglob("*"):
        if path.is_file():
            (link := folder / path.relative_to(model)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())
    return folder


def _restart_scheduler(bench: Bench) -> Iterator[Row]:
    """The shards stay, and `phalanx scheduler` is ended under load and started again."""
    calls = varied_calls(4, max_tokens=16)
    with Deployment() as deployment:
        shards = [deployment.shard() for _ in range(bench.size)]
        addresses = [shard.logged(event="Waiting for a scheduler")["address"] for shard in shards]
        server = deployment.scheduler(bench.model, addresses)
        server.wait_serving()
        judge = undisturbed(server, calls)
        for ending in signal.SIGKILL, signal.SIGTERM:
            with Streams(server, calls, repeat=True) as streams:
                streams.wait_for_tokens(2)
                server.popen.send_signal(ending)
                server.wait()
            server = deployment.scheduler(bench.model, addresses)
            origins = [shard["weights"] for shard in server.wait_serving()["shards"]]
            with Streams(server, calls) as streams:
                counts = judge(streams.finish())
            yield {
                "case": f"{NEW_SCHEDULER} after {ending.name}",
                "launch_to_serving_s": logged_at(server.logged(lifecycle="serve")) - server.started_at,
                "weights": origins,
                **verdict(counts, spared_a_load="files" not in origins),
            }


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
            origin = server.status()["shards"][rank]["weights"]
            yield {
                "rank": rank,
                "streams": count,
                "tokens_in_flight": tokens,
                "shortest_pause_s": min(pauses_s),
                "longest_pause_s": max(pauses_s),
                **{f"{phase}_s": float(seconds) for phase, seconds in resumed["phases_s"].items()},
                **{name: resumed[name] for name in ("kept_tokens", "recomputed_tokens")},
                "weights": origin,
                "problems": problems(
                    all_open=not any(stream.ended for stream in streams.all),
                    spared_a_load=origin != "files" or not status["shards"][rank]["weights_held"],
                ),
            }


def cost(bench: Bench) -> Iterator[Row]:
    """Two servers take short turns, so that both meet the same noise. Pairs start in alternate order."""
    ratios: dict[str, list[float]] = {case: [] for case in LOADS}
    for pair in range(bench.setting.runs or 4):
        with Deployment() as deployment:
            servers = {}
            for mirrors in (bool(pair % 2), not pair % 2):
                flags = () if mirrors else ("--kv-mirror-memory-bytes", 0)
                servers[mirrors] = deployment.serve(bench.model, "-tp", bench.size, "--standby", 0, *flags)
                servers[mirrors].wait_serving()
            for case, load in LOADS.items():
                for turn in range(11):
                    rates = {mirrors: rate(servers[mirrors], load) for mirrors in (bool(turn % 2), not turn % 2)}
                    ratios[case] += [rates[True] / rates[False]] if turn else []
    for case, found in ratios.items():
        low, median, high = statistics.quantiles(found)
        yield {"case": case, "turns": len(found), "with_over_without": median, "quartile_1": low, "quartile_3": high}


def rate(server: Server, load: speed.Latency) -> float:
    return float(asyncio.run(speed.measure(load, server.address("grpc"), server.api_key))["total_tokens_per_s"])
