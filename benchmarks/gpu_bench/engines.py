"""The same workloads on a real server and on transformers. Figures are yielded at once, and so outlive a failure."""

import asyncio
import contextlib
import dataclasses
import json
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gpu_bench import profiled_worker, traffic
from gpu_bench.checkpoints import Checkpoints
from gpu_bench.profiled_worker import Order
from gpu_bench.shape import Shape
from phalanx.bench import speed
from phalanx.bench.deployment import Deployment, Server
from phalanx.shard.service.worker_process import WORKER_MODULE_VARIABLE

Figures = Iterator[tuple[str, Any]]

_BENCHMARKS = Path(__file__).resolve().parent.parent
_ORDER_FILE = "order.json"
_ROUNDS = 3
_START_LIMIT_S = 240
_QUIET_S, _CAPTURES_LIMIT_S = 1.5, 40
# A profiler holds the worker for seconds as it starts and stops.
_PATIENCE = ("--step-timeout", 120, "--heartbeat-timeout", 120)


class Mode(NamedTuple):
    coding: str = "16-bit"
    flags: Sequence[str] = ()


MODES = {
    "default": Mode(),
    "fp8": Mode("fp8"),
    "deterministic": Mode(flags=["--deterministic"]),
    "fp8-rows": Mode("fp8-rows"),
    "enforce-eager": Mode(flags=["--enforce-eager"]),
}


def phalanx(models: Checkpoints, mode: Mode, is_brief: bool) -> Figures:
    """Only the default server is profiled in mixed traffic, and killed: there is not the time for each."""
    shape, device, is_default = models.shape, models.device, mode == Mode()
    with Deployment(_environment()) as deployment:
        order_file = deployment.folder / _ORDER_FILE
        # A standby reads the whole checkpoint as it starts, which would disturb the timing of kernels.
        standby = [] if is_default and not is_brief else ["--standby", 0]
        # GPUs always time their kernels. The flag lets a brief rehearsal do so too.
        with _serving(deployment, models, mode, *standby, *["--tune-kernels"] * is_brief) as server:
            yield from checked(_start(server), server.status)
            yield from checked(_speeds(server, shape, device), server.status)
            if not is_brief:
                yield from checked(_profiles(server, shape, device, order_file, is_default), server.status)
            if is_default and not is_brief:
                yield "recovery_pause_s", traffic.recovery_pause_s(server, shape)
                resumed = server.logged(lifecycle="resume")
                yield "recovery", {name: resumed[name] for name in ("phases_s", "kept_tokens", "recomputed_tokens")}
            refuse_fallbacks(server.status())


def prepare(models: Checkpoints, modes: Mapping[str, Mode]) -> Figures:
    """Writes the checkpoints while a server of one layer for each mode fills Triton's cache, all side by side."""
    with contextlib.ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="phalanx-gpu-")))
        thin = dataclasses.replace(models, folder=scratch, shape=dataclasses.replace(models.shape, layers=1))
        # These servers time their kernels on a shared card, so their choices must not reach a later server.
        deployment = cleanup.enter_context(
            Deployment(_environment() | {"PHALANX_KERNEL_CACHE": str(scratch / "kernels")})
        )
        small = "--standby", 0, "--kv-cache-memory-bytes", 1 << 28
        servers = {
            name: cleanup.enter_context(_serving(deployment, thin, mode, *small)) for name, mode in modes.items()
        }
        for mode in modes.values():
            models.get(mode.coding)
        for name, server in servers.items():
            yield name, server.wait_serving(timeout_s=_START_LIMIT_S)["tuning"]


def _environment() -> dict[str, str]:
    paths = [str(_BENCHMARKS.parent), str(_BENCHMARKS), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {WORKER_MODULE_VARIABLE: profiled_worker.__name__, "PYTHONPATH": os.pathsep.join(paths)}


@contextlib.contextmanager
def _serving(deployment: Deployment, models: Checkpoints, mode: Mode, *flags: object) -> Iterator[Server]:
    folder, device = models.get(mode.coding), ("--device", models.device.type, "--dtype", models.dtype)
    # The server needs the memory in which the weights were drawn.
    torch.cuda.empty_cache()
    order_file = deployment.folder / _ORDER_FILE
    deployment.environment |= {"HF_HUB_OFFLINE": "1", profiled_worker.ORDER_VARIABLE: str(order_file)}
    # Random weights fall into loops, which speculation would turn into speed that no real model has.
    server = deployment.serve(folder, *device, "--no-speculation", *_PATIENCE, *mode.flags, *flags)
    try:
        yield server
    finally:
        for line in server.complaints():
            # The profiler announces its start and stop, and that it keeps only one recording.
            if not (line["event"].startswith("USDT:") or "Profiler clears events" in line["event"]):
                print(f"The server said: {json.dumps(line)}", flush=True)


def _latency(
    server: Server, batch: int, input_len: int, output_len: int, rounds: int = _ROUNDS, warm_up: int = 1
) -> Any:
    workload = speed.Latency(input_len, output_len, batch_size=batch, num_iters=rounds, num_iters_warmup=warm_up)
    return asyncio.run(speed.measure(workload, server.address("grpc")))


def _start(server: Server) -> Figures:
    status = server.wait_serving(timeout_s=_START_LIMIT_S)
    yield "ready_s", time.time() - server.started_at
    for line in server.log(event="Checked the kernels")[:1]:
        yield "self_check_s", line["seconds"]
    yield "tuning", status["tuning"]


def _speeds(server: Server, shape: Shape, device: torch.device) -> Figures:
    if device.type == "cuda":
        wait_for_captures(lambda: len(server.log(event="Captured a CUDA graph")))
    one = _latency(server, 1, shape.input_len, shape.output_len)
    yield "decode_tokens_per_s", 1 / one["inter_token_latency_s"]["mean"]
    prefill = _latency(server, 1, shape.prefill_len, 1, rounds=2 * _ROUNDS + 1)
    yield "prefill_tokens_per_s", shape.prefill_len / prefill["time_to_first_token_s"]["p50"]
    batch = _latency(server, shape.batch, shape.input_len, shape.output_len)
    yield "batch_tokens_per_s", shape.batch * shape.output_len / batch["batch_latency_s"]["p50"]


def wait_for_captures(count: Callable[[], int]) -> None:
    """An idle server captures its next graph at once. Between two rounds, that would delay the next prefill."""
    deadline, seen = time.monotonic() + _CAPTURES_LIMIT_S, None
    while seen != (seen := count()) and time.monotonic() < deadline:
        time.sleep(_QUIET_S)


def _profiles(server: Server, shape: Shape, device: torch.device, order_file: Path, is_default: bool) -> Figures:
    def order_profile(order: Order) -> None:
        order_file.write_text(json.dumps(order))
        os.kill(server.worker(0), signal.SIGUSR2)

    def read_profile(order: Order) -> dict[str, float]:
        if not Path(order.path).exists():
            raise RuntimeError(f"The server never ran the {3 * order.steps} steps that were to be profiled.")
        record = json.loads(Path(order.path).read_text())
        return {**profiled_worker.summarise(record.pop("spans_us")), **record}

    yield "mixed_tokens_per_s", traffic.mixed_tokens_per_s(server, shape)

    # After the speeds, since a profiler may slow a process for the rest of its life.
    full = Order(shape.batch, shape.output_len // 4, device.type, str(order_file.with_name("idle")))
    order_profile(full)
    _latency(server, shape.batch, shape.input_len, 2 * shape.output_len, rounds=1, warm_up=0)
    yield "idle", read_profile(full)
    if is_default:
        mixed = Order(None, shape.output_len // 2, device.type, str(order_file.with_name("mixed-idle")))
        traffic.during_mixed(server, shape, lambda: order_profile(mixed), Path(mixed.path).exists)
        yield "mixed_idle", read_profile(mixed)


def checked(figures: Figures, status: Callable[[], dict[str, Any]]) -> Figures:
    """Drops a figure that a recovery has spoilt, and adds the fallbacks, as soon as there are any, to the rest."""
    known = None
    for figure in figures:
        now = status()
        if now["epoch"] != 1:
            raise RuntimeError(f"A shard failed before {figure[0]} was measured.")
        if (found := _fallbacks(now)) and found != known:
            yield "fallbacks", (known := found)
        yield figure


def refuse_fallbacks(status: dict[str, Any]) -> None:
    if found := _fallbacks(status):
        raise RuntimeError(f"These figures are not those of the tuned kernels: {found}")


def _fallbacks(status: dict[str, Any]) -> dict[str, str]:
    is_plain = any(shard["kernels"] == "reference" for shard in status["shards"])
    return dict(status["fallbacks"] or {}) | ({"every op": "the shard runs on plain torch"} if is_plain else {})


def transformers(models: Checkpoints) -> Figures:
    """Its plain `generate`, with SDPA attention and no compilation."""
    from transformers import AutoModelForCausalLM

    model, shape, device, dtype = models.get("16-bit"), models.shape, models.device, models.dtype
    network: Any = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype), local_files_only=True)
    network.to(device)

    def seconds(batch: int, input_len: int, output_len: int) -> float:
        times = []
        for _ in range(1 + _ROUNDS):
            prompts = torch.randint(shape.vocabulary, (batch, input_len), device=device)
            started = time.perf_counter()
            output = network.generate(
                prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=output_len, do_sample=False
            ).cpu()
            times.append(time.perf_counter() - started)
            if output.shape != (batch, input_len + output_len):
                raise RuntimeError(f"transformers did other work than was asked: {list(output.shape)}")
        return statistics.median(times[1:])

    yield "batch_tokens_per_s", shape.batch * shape.output_len / seconds(shape.batch, shape.input_len, shape.output_len)
    decode_s = seconds(1, shape.input_len, shape.output_len) - seconds(1, shape.input_len, 1)
    yield "decode_tokens_per_s", (shape.output_len - 1) / decode_s
    yield "prefill_tokens_per_s", shape.prefill_len / seconds(1, shape.prefill_len, 1)
