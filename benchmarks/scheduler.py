"""What the scheduler itself costs, against eight shards with no model, which answer at once or as fast as GPUs.

    python -m benchmarks.scheduler
    python -m benchmarks.scheduler --only grpc-256 http-256 calls

docs/performance.md has the method.
"""

import argparse
import asyncio
import contextlib
import json
import random
import shutil
import signal
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import psutil

from benchmarks.instant_worker import STEP_MS_VARIABLE
from phalanx.bench.deployment import Deployment, Server
from phalanx.bench.results import check_writable, write_results
from phalanx.formats.hub import fetch
from phalanx.net import event_loop
from phalanx.protos import inference_pb2 as pb
from phalanx.shard.service.worker_process import WORKER_MODULE_VARIABLE

MODEL, CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", 32_768
METHOD = "/phalanx.v1.InferenceService/GenerateStream"
FLAGS = "--standby", 0, "--device", "cpu", "--log-level", "info", "--max-num-batched-tokens", 65_536


class Case(NamedTuple):
    api: str = "gRPC"
    streams: int = 256
    queued: int = 0
    prompt_len: int = 1000
    repetition_penalty: float = 1


class Shards(NamedTuple):
    step_ms: int = 10
    are_remote: bool = False
    """Remote shards get their steps over gRPC with TLS. A scheduler's children get them over a socket pair."""
    size: int = 8

    def __str__(self) -> str:
        return f"{self.size} {'remote' if self.are_remote else 'local'}, {self.step_ms} ms"


LOCAL, REMOTE = Shards(), Shards(are_remote=True)
CASES = {
    "instant": (Shards(0), Case()),
    "grpc-64": (LOCAL, Case(streams=64)),
    "grpc-256": (LOCAL, Case()),
    "http-256": (LOCAL, Case("HTTP")),
    "queued": (LOCAL, Case(queued=2000)),
    "long": (LOCAL, Case(repetition_penalty=1.1, prompt_len=10_000)),
    "remote-grpc-256": (REMOTE, Case()),
    "remote-http-256": (REMOTE, Case("HTTP")),
}
CALLS = {"calls": LOCAL, "remote-calls": REMOTE, "calls-1-shard": Shards(size=1)}
"""On a small machine, eight shards' processes take much of the cores from the scheduler."""
PARTS = "memory", *CASES, *CALLS
GPU_RUN_MS, BURST = 30, 500

HELD = {"256 streams": Case(), "2,000 more queued": Case(queued=2000), "prompts of 10,000": Case(prompt_len=10_000)}

COLUMNS = "Shards", "API", "Streams", "Queued", "Prompt", "Penalty", "CPU ms", "Step ms", "Tokens a response"


def random_request(case: Case, max_tokens: int) -> tuple[list[int], dict[str, Any]]:
    sampling = {"max_tokens": max_tokens, "ignore_eos": True, "repetition_penalty": case.repetition_penalty}
    return random.choices(range(40_000), k=case.prompt_len), sampling


def grpc_request(case: Case, max_tokens: int) -> bytes:
    prompt, sampling = random_request(case, max_tokens)
    return pb.GenerateRequest(token_ids=prompt, sampling=sampling).SerializeToString()


def cpu_s(server: Server) -> float:
    """Of all the scheduler's threads."""
    return sum(psutil.Process(server.pid).cpu_times()[:2])


class Load:
    """Reads streams without parsing them, to leave the cores to the server."""

    def __init__(self, server: Server, channel: grpc.aio.Channel) -> None:
        self.responses = 0
        self._http = server.address("http").split(":")
        self._stream: Any = channel.unary_stream(METHOD)

    async def request(self, case: Case, max_tokens: int) -> None:
        if case.api == "gRPC":
            async for _ in self._stream(grpc_request(case, max_tokens)):
                self.responses += 1
            return
        prompt, sampling = random_request(case, max_tokens)
        body = json.dumps({"prompt": prompt, "stream": True, **sampling})
        reader, writer = await asyncio.open_connection(*self._http)
        with contextlib.closing(writer):
            head = f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}"
            writer.write(f"{head}\r\n\r\n{body}".encode())
            while data := await reader.read(1 << 16):
                self.responses += data.count(b"data: ")


async def until(server: Server, running: int, waiting: int) -> None:
    wanted = {"running": running, "waiting": waiting}
    await asyncio.to_thread(server.wait_status, lambda status: status["requests"] == wanted, str(wanted), 60)


@contextlib.asynccontextmanager
async def open_streams(server: Server, load: Load, case: Case) -> AsyncIterator[None]:
    streams, queued, tasks = case.streams, case.queued, []
    for count in range(1, streams + queued + 1):
        tasks.append(asyncio.create_task(load.request(case, CONTEXT)))
        if count % 128 == 0 or count == streams + queued:
            await until(server, min(count, streams), max(0, count - streams))
    yield
    for task in tasks:
        task.cancel()
    await until(server, 0, 0)


async def measure_case(server: Server, load: Load, case: Case, duration_s: float) -> tuple[float, float, float]:
    """The scheduler's CPU time for a step, the time between steps, and the tokens in a response."""

    async def counters() -> tuple[float, float, int, int]:
        tokens = (await asyncio.to_thread(server.status))["generated_tokens"]
        return cpu_s(server), time.monotonic(), tokens, load.responses

    async with open_streams(server, load, case):
        # Until the prefills are over. From then on, each step has one token of every stream.
        await asyncio.sleep(1)
        before = await counters()
        await asyncio.sleep(duration_s)
        busy_s, wall_s, tokens, responses = (b - a for a, b in zip(before, await counters(), strict=True))
    steps = tokens / case.streams
    return 1e3 * busy_s / steps, 1e3 * wall_s / steps, tokens / responses


async def measure_cases(server: Server, cases: list[Case], arguments: argparse.Namespace) -> list[list[Any]]:
    """Medians over rounds, in each of which the cases take turns."""
    async with grpc.aio.insecure_channel(server.address("grpc")) as channel:
        load, duration_s = Load(server, channel), arguments.duration
        rounds = [[await measure_case(server, load, c, duration_s) for c in cases] for _ in range(arguments.rounds)]
    return [
        [*case, *(round(statistics.median(figure), 1) for figure in zip(*runs, strict=True))]
        for case, *runs in zip(cases, *rounds, strict=True)
    ]


async def measure_calls(server: Server, rounds: int) -> dict[str, float]:
    """Bursts of new gRPC calls, of 100 tokens in and one out, beside 200 streams.

    The CPU times are all that a process used during a burst, over the calls. So they include the streams' cost.
    """
    figures, channel = [], grpc.aio.insecure_channel(server.address("grpc"))
    # A stream of one response is the same on the wire as a unary call, which costs the client a third as much.
    call: Any = channel.unary_unary(METHOD)
    async with channel, open_streams(server, Load(server, channel), Case(streams=200)):
        await asyncio.sleep(1)
        for _ in range(rounds):
            requests = [grpc_request(Case(prompt_len=100), 1) for _ in range(BURST)]
            before = time.monotonic(), cpu_s(server), time.process_time()
            responses = await asyncio.gather(*map(call, requests))
            after = time.monotonic(), cpu_s(server), time.process_time()
            assert all(pb.GenerateResponse.FromString(each).finish_reason == "length" for each in responses)
            wall_ms, scheduler_ms, client_ms = (1e3 * (b - a) / BURST for a, b in zip(before, after, strict=True))
            figures.append((1e3 / wall_ms, scheduler_ms, client_ms))
    medians = (round(statistics.median(figure), 2) for figure in zip(*figures, strict=True))
    return dict(zip(("calls_per_s", "scheduler_cpu_ms", "client_cpu_ms"), medians, strict=True))


async def measure_resident(server: Server, requests: int) -> list[int]:
    """MiB after each fifth."""
    resident = []
    async with grpc.aio.insecure_channel(server.address("grpc")) as channel:
        load = Load(server, channel)
        for _ in range(5):
            for _ in range(requests // 5 // 100):
                await asyncio.gather(*(load.request(Case(prompt_len=100), 8) for _ in range(100)))
            resident.append(psutil.Process(server.pid).memory_info().rss >> 20)
    return resident


async def measure_held(server: Server, case: Case) -> int:
    """The resident bytes that each token of the open requests costs."""
    process = psutil.Process(server.pid)
    before = process.memory_info().rss
    channel = grpc.aio.insecure_channel(server.address("grpc"))
    async with channel, open_streams(server, Load(server, channel), case):
        generated = (await asyncio.to_thread(server.status))["generated_tokens"]
        return (process.memory_info().rss - before) // ((case.streams + case.queued) * case.prompt_len + generated)


@contextlib.contextmanager
def instant_deployment(step_ms: int) -> Iterator[tuple[Deployment, str]]:
    """Its shards have the worker with no model. It comes with a model's folder that has no weights."""
    variables = {WORKER_MODULE_VARIABLE: "benchmarks.instant_worker", STEP_MS_VARIABLE: str(step_ms)}
    variables["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as folder, Deployment(variables) as deployment:
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(str(fetch(MODEL, None, name)), Path(folder, name))
        config = json.loads(Path(folder, "config.json").read_text())
        Path(folder, "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
        yield deployment, folder


@contextlib.contextmanager
def serving(shards: Shards, *more_flags: object) -> Iterator[Server]:
    flags = [*FLAGS, *more_flags, "-tp", shards.size]
    if shards.step_ms:
        # These shards count as CPUs, whose runs of steps are longer than those of the GPUs that they stand for.
        flags += "--num-scheduler-steps", max(GPU_RUN_MS // shards.step_ms, 1)
    with instant_deployment(shards.step_ms) as (deployment, folder):
        if shards.are_remote:
            started = [deployment.shard() for _ in range(shards.size)]
            addresses = [shard.logged(event="Waiting for a scheduler")["address"] for shard in started]
            server = deployment.scheduler(folder, addresses, *flags)
        else:
            server = deployment.serve(folder, *flags)
        server.wait_serving()
        yield server


def measure_memory(requests: int) -> dict[str, Any]:
    # A cache that the first fifth fills, since the index of prefixes grows until then.
    with serving(Shards(0), "--num-gpu-blocks-override", 4096) as server:
        resident = event_loop.run(measure_resident(server, requests))
    print(f"Resident MiB after each {requests // 5:,} requests: {', '.join(map(str, resident))}")
    held = {}
    for name, case in HELD.items():
        with serving(Shards(50)) as server:
            held[name] = event_loop.run(measure_held(server, case))
    print(f"Bytes for each token held: {held}")
    return {"resident_mib": resident, "held_bytes": held}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to measure")
    parser.add_argument("--duration", type=float, default=2, help="seconds for each case, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--output-json")
    arguments = parser.parse_args()
    # So that the server is stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    check_writable(arguments.output_json)
    results = measure_memory(arguments.requests) if "memory" in arguments.only else {}
    chosen, rows = [CASES[name] for name in CASES if name in arguments.only], []
    bursts = {CALLS[name]: name for name in CALLS if name in arguments.only}
    for shards in dict.fromkeys([*(shards for shards, _ in chosen), *bursts]):
        with serving(shards) as server:
            if cases := [case for its_shards, case in chosen if its_shards == shards]:
                print(f"\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
                for row in event_loop.run(measure_cases(server, cases, arguments)):
                    rows.append([str(shards), *row])
                    print(f"| {' | '.join(map(str, rows[-1]))} |", flush=True)
            if name := bursts.get(shards):
                results[name] = event_loop.run(measure_calls(server, arguments.rounds))
                print(f"\n{name}: {results[name]}", flush=True)
    write_results(arguments.output_json, "scheduler", vars(arguments), results | {"columns": COLUMNS, "cases": rows})


if __name__ == "__main__":
    main()
