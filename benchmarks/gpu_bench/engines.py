"""The same workloads on a real server and on transformers. Figures are yielded at once, and so outlive a failure."""

import asyncio
import json
import os
import signal
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from gpu_bench import profiled_worker
from gpu_bench.shape import Shape
from phalanx.bench import speed
from phalanx.bench.deployment import Deployment
from phalanx.shard.worker_process import WORKER_MODULE_VARIABLE

Figures = Iterator[tuple[str, Any]]

_ROUNDS = 3
# A profiler holds the worker for seconds as it starts and stops.
_PATIENCE = ("--step-timeout", 120, "--heartbeat-timeout", 120)


def phalanx(model: Path, shape: Shape, device: torch.device, dtype: str, flags: Sequence[str]) -> Figures:
    paths = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {WORKER_MODULE_VARIABLE: profiled_worker.__name__, "PYTHONPATH": os.pathsep.join(paths)}
    with Deployment(environment | {"HF_HUB_OFFLINE": "1"}) as deployment:
        order = profiled_worker.Order(shape.batch, shape.output_len // 4, device.type, str(deployment.folder / "idle"))
        deployment.environment[profiled_worker.ORDER_VARIABLE] = json.dumps(order)
        server = deployment.serve(
            model, "--device", device.type, "--dtype", dtype, "--on-failure", "exit", *_PATIENCE, *flags
        )

        def measure(batch_size: int, input_len: int, output_len: int, rounds: int = _ROUNDS, warm_up: int = 1) -> Any:
            workload = speed.Latency(
                input_len, output_len, batch_size=batch_size, num_iters=rounds, num_iters_warmup=warm_up
            )
            return asyncio.run(speed.measure(workload, server.address("grpc")))

        try:
            server.wait_serving()
            yield "ready_s", time.time() - server.started_at
            # First, so that any work that was put off until after readiness is over before the shorter runs.
            batch = measure(shape.batch, shape.input_len, shape.output_len)
            yield "batch_tokens_per_s", shape.batch * shape.output_len / batch["batch_latency_s"]["p50"]
            one = measure(1, shape.input_len, shape.output_len)
            yield "decode_tokens_per_s", 1 / one["inter_token_latency_s"]["mean"]
            prefill = measure(1, shape.prefill_len, 1)
            yield "prefill_tokens_per_s", shape.prefill_len / prefill["time_to_first_token_s"]["p50"]
            # Last, since a profiler may slow a process for the rest of its life.
            os.kill(server.worker(0), signal.SIGUSR2)
            measure(shape.batch, shape.input_len, 2 * shape.output_len, rounds=1, warm_up=0)
            if not Path(order.path).exists():
                raise RuntimeError(f"The server never ran {3 * order.steps} decode steps of {shape.batch} requests.")
            yield "idle", profiled_worker.summarise(**json.loads(Path(order.path).read_text()))
        finally:
            for line in server.complaints():
                # The profiler announces its start and stop.
                if not line["event"].startswith("USDT:"):
                    print(f"The server said: {json.dumps(line)}", flush=True)


def transformers(model: Path, shape: Shape, device: torch.device, dtype: str) -> Figures:
    """Its plain `generate`, with SDPA attention and no compilation."""
    from transformers import AutoModelForCausalLM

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
