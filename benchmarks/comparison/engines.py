"""Phalanx and its peers, each with its best settings."""

import contextlib
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path

from phalanx.bench.callers import Trace, openai_caller
from phalanx.bench.deployment import Deployment, Server, wait_for
from phalanx.bench.load import send

Engine = Callable[[Sequence[str], int], Awaitable[list[Trace]]]
"""Completes prompts at once, each by a number of tokens."""

THREADS = len(os.sched_getaffinity(0))


def at_address(address: str) -> Engine:
    async def run(prompts: Sequence[str], output_len: int) -> list[Trace]:
        async with openai_caller(address, None, False, None) as call:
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
    """F16 is llama.cpp's fastest 16-bit type."""
    if not (path := cache / f"{name}-{kind}.gguf").exists():
        part = path.with_suffix(".part")
        if kind == "F16":
            command = [sys.executable, converter, folder, "--outtype", "f16", "--outfile", part]
        else:
            command = [programs / "llama-quantize", gguf(folder, name, "F16", programs, converter, cache), part, kind]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SystemExit(f"Cannot make {path}:\n{result.stderr[-2000:]}")
        part.rename(path)
    return path


@contextlib.contextmanager
def llama_cpp(programs: Path, model: Path) -> Iterator[Engine]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_ready() -> bool:
        with contextlib.suppress(OSError):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/health").close()
            return True
        return False

    flags = f"-t {THREADS} -np 16 -c 18432 --cache-ram 0 --host 127.0.0.1 --port {port}".split()
    quiet = subprocess.DEVNULL
    with subprocess.Popen([programs / "llama-server", "-m", model, *flags], stdout=quiet, stderr=quiet) as server:
        try:
            wait_for(is_ready, "llama-server")
            yield at_address(f"127.0.0.1:{port}")
        finally:
            server.kill()


def transformers(folder: Path) -> Engine:
    """Called directly, as one batch. On a processor without bfloat16 arithmetic, float32 is its fastest type."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    torch.set_num_threads(THREADS)

    async def run(prompts: Sequence[str], output_len: int) -> list[Trace]:
        started, batch = time.perf_counter(), tokenizer(list(prompts), return_tensors="pt")
        output = network.generate(**batch, min_new_tokens=output_len, max_new_tokens=output_len, do_sample=False)
        input_len = batch.input_ids.shape[1]
        return [Trace(started, [time.perf_counter()], input_len, len(row) - input_len) for row in output]

    return run
