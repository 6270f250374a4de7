"""Phalanx and its peers, each with its best settings."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.comparison.limits import has_bfloat16_dots
from phalanx.bench.callers import Trace, openai_caller
from phalanx.bench.deployment import Deployment, Server, wait_for
from phalanx.bench.load import send

Engine = Callable[[Sequence[str], int, float], Awaitable[list[Trace]]]
"""Completes prompts at once, each by a number of tokens, at a temperature."""

THREADS = len(os.sched_getaffinity(0))
LLAMA_NGRAM = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "4", "--spec-ngram-simple-size-m", "15"]
LLAMA_DRAFTS = (["--spec-draft-n-max", "16"], ["--spec-draft-n-max", "3", "--spec-draft-p-min", "0"])
"""Its default, which drafts while the drafter is sure, and a fixed few. Either can be the faster."""
LLAMA_ONE_CHAT = ["-np", "1", "-c", "2048", "--top-k", "0", "--top-p", "1", "--min-p", "0"]
"""A small cache, and sampling from all tokens as Phalanx does."""
SMALL_CACHE = ["--kv-cache-memory-bytes", str(1 << 30), "--kv-mirror-memory-bytes", str(3 << 29)]
"""The size of OpenVINO's cache, so that several servers of a large model fit in memory."""
_QUIET_CORES, _LOOK_S, _LONGEST_WAIT_S = 0.3, 0.1, 5


def wait_for_quiet() -> None:
    """Until an engine has done what it does once it is idle."""
    deadline = time.monotonic() + _LONGEST_WAIT_S
    cores = os.sched_getaffinity(0)
    while time.monotonic() < deadline:
        busy = psutil.cpu_percent(_LOOK_S, percpu=True)
        if sum(percent for core, percent in enumerate(busy) if core in cores) < 100 * _QUIET_CORES:
            return


def in_turns(server: Server, chat: bool = False) -> Engine:
    """Its processes are stopped between its turns. An idle server checks its cache, which slows the other engines."""
    engine, processes = at_address(server.address("http"), chat), [root := psutil.Process(server.pid)]

    async def run(prompts: Sequence[str], output_len: int, temperature: float = 0) -> list[Trace]:
        for process in reversed(processes):
            process.send_signal(signal.SIGCONT)
        wait_for_quiet()
        traces = await engine(prompts, output_len, temperature)
        wait_for_quiet()
        if complaints := [line["event"] for line in server.log() if line["level"] == "error"]:
            raise SystemExit(f"A server had a fault: {complaints}")
        processes[1:] = root.children(recursive=True)
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        return traces

    return run


def at_address(address: str, chat: bool = False) -> Engine:
    async def run(prompts: Sequence[str], output_len: int, temperature: float = 0) -> list[Trace]:
        async with openai_caller(address, None, chat, None, temperature) as call:
            return await send(call, prompts, output_len, len(prompts))

    return run


@contextlib.contextmanager
def phalanx(folder: Path, shards: int, *flags: str) -> Iterator[Server]:
    with Deployment() as deployment:
        cores = "--device", "cpu", "-tp", shards, "--threads", max(1, THREADS // shards)
        server = deployment.serve(folder, *cores, "--log-level", "info", *flags)
        server.logged(event="Serving")
        yield server


def gguf(folder: Path, name: str, kind: str, programs: Path, converter: Path, cache: Path) -> Path:
    if not (path := cache / f"{name}-{kind}.gguf").exists():
        part = path.with_suffix(".part")
        if kind in ("F16", "BF16"):
            command = [sys.executable, converter, folder, "--outtype", kind.lower(), "--outfile", part]
        else:
            command = [programs / "llama-quantize", gguf(folder, name, "F16", programs, converter, cache), part, kind]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SystemExit(f"Cannot make {path}:\n{result.stderr[-2000:]}")
        part.rename(path)
    return path


@contextlib.contextmanager
def llama_cpp(programs: Path, model: Path, *more: str, chat: bool = False) -> Iterator[Engine]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_ready() -> bool:
        with contextlib.suppress(OSError):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/health").close()
            return True
        return False

    # No prompt is repeated, so saving caches and recurrent states for later prompts would only slow it down.
    saving = "--cache-ram 0 --ctx-checkpoints 0"
    flags = f"-t {THREADS} -np 16 -c 18432 {saving} --host 127.0.0.1 --port {port}".split() + list(more)
    quiet = subprocess.DEVNULL
    with subprocess.Popen([programs / "llama-server", "-m", model, *flags], stdout=quiet, stderr=quiet) as server:
        try:
            wait_for(is_ready, "llama-server")
            engine = at_address(f"127.0.0.1:{port}", chat)

            async def run(prompts: Sequence[str], output_len: int, temperature: float = 0) -> list[Trace]:
                wait_for_quiet()
                return await engine(prompts, output_len, temperature)

            yield run
        finally:
            server.kill()


def openvino(folder: Path, model: Path) -> Engine:
    """Called directly, at its default precision. It is greedy whatever the temperature."""
    import numpy as np
    import openvino as ov
    import openvino_genai as genai
    from tokenizers import Tokenizer

    limits = genai.SchedulerConfig()
    limits.cache_size, limits.max_num_batched_tokens = 1, 1024
    pipeline = genai.ContinuousBatchingPipeline(model, limits, "CPU", {"INFERENCE_NUM_THREADS": THREADS})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    async def run(prompts: Sequence[str], output_len: int, temperature: float = 0) -> list[Trace]:
        wait_for_quiet()
        started, settings = time.perf_counter(), genai.GenerationConfig(max_new_tokens=output_len, ignore_eos=True)
        inputs = [tokenizer.encode(prompt).ids for prompt in prompts]
        results = pipeline.generate([ov.Tensor(np.array([ids], np.int64)) for ids in inputs], [settings] * len(inputs))
        pairs = zip(inputs, results, strict=True)
        return [Trace(started, [time.perf_counter()], len(ids), len(each.m_generation_ids[0])) for ids, each in pairs]

    return run


def transformers(folder: Path) -> Engine:
    """Called directly, as one greedy batch, in the type that this processor is fastest in."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16 if has_bfloat16_dots() else torch.float32
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    torch.set_num_threads(THREADS)

    async def run(prompts: Sequence[str], output_len: int, temperature: float = 0) -> list[Trace]:
        started, batch = time.perf_counter(), tokenizer(list(prompts), return_tensors="pt")
        output = network.generate(**batch, min_new_tokens=output_len, max_new_tokens=output_len, do_sample=False)
        input_len = batch.input_ids.shape[1]
        return [Trace(started, [time.perf_counter()], input_len, len(row) - input_len) for row in output]

    return run
