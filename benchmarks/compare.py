"""Phalanx, llama.cpp and transformers in turn, on the same cores and the same prompts.

    python benchmarks/compare.py MODEL --llama-server PATH --gguf FILE

docs/performance.md has the method, and how to build a fair llama.cpp.
"""

import argparse
import contextlib
import json
import os
import random
import socket
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from phalanx.bench.deployment import Deployment, wait_for
from phalanx.bench.results import check_writable, write_results

Engine = Callable[[list[str], int], list[tuple[int, int]]]
"""Completes prompts at once, each by a number of tokens. Returns how many tokens each one read and wrote."""

WORKLOADS = {"1 request": (1, 128, 128), "16 requests": (16, 128, 128), "prefill of 1,024": (1, 1024, 1)}
"""Requests, tokens in, tokens out."""
THREADS = len(os.sched_getaffinity(0))


def concurrently(complete: Callable[[str, int], tuple[int, int]]) -> Engine:
    def run(prompts: list[str], output_len: int) -> list[tuple[int, int]]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: complete(prompt, output_len), prompts))

    return run


@contextlib.contextmanager
def phalanx(model: str, shards: int) -> Iterator[Engine]:
    with Deployment() as deployment:
        server = deployment.serve(model, "--device", "cpu", "-tp", shards, "--threads", THREADS // shards)
        server.wait_serving()

        def complete(prompt: str, output_len: int) -> tuple[int, int]:
            usage = client.generate(prompt, max_tokens=output_len, temperature=0, ignore_eos=True).usage
            return usage.prompt_tokens, usage.completion_tokens

        with server.client() as client:
            yield concurrently(complete)


@contextlib.contextmanager
def llama_cpp(program: str, gguf: str) -> Iterator[Engine]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(path: str, body: dict[str, Any] | None = None) -> Any:
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
        with opener.open(request, timeout=600) as response:
            return json.load(response)

    def is_ready() -> bool:
        with contextlib.suppress(OSError):
            return bool(call("/health"))
        return False

    def complete(prompt: str, output_len: int) -> tuple[int, int]:
        body = {"prompt": prompt, "max_tokens": output_len, "temperature": 0, "ignore_eos": True}
        usage = call("/v1/completions", body)["usage"]
        return usage["prompt_tokens"], usage["completion_tokens"]

    flags = f"-t {THREADS} -np 16 -c 18432 --cache-ram 0 --host 127.0.0.1 --port {port}".split()
    with subprocess.Popen(
        [program, "-m", gguf, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_for(is_ready, "llama-server")
            yield concurrently(complete)
        finally:
            server.kill()


def transformers(model: str, tokenizer: Any) -> Engine:
    # On a processor without bfloat16 arithmetic, float32 is its fastest type.
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    torch.set_num_threads(THREADS)

    def run(prompts: list[str], output_len: int) -> list[tuple[int, int]]:
        batch = tokenizer(prompts, return_tensors="pt")
        output = network.generate(**batch, min_new_tokens=output_len, max_new_tokens=output_len, do_sample=False)
        input_len = batch.input_ids.shape[1]
        return [(input_len, len(row) - input_len) for row in output]

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--llama-server", required=True, help="the program")
    parser.add_argument("--gguf", required=True, help="the same model, converted to F16")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output-json")
    arguments = parser.parse_args()
    check_writable(arguments.output_json)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    # Whole words of one token each: llama.cpp answers 500 when its output is not UTF-8.
    texts = (tokenizer.decode([token_id]) for token_id in range(300, 5000))
    words = [text for text in texts if text[:1] == " " and text[1:].isalpha() and text.isascii() and len(text) > 4]

    with contextlib.ExitStack() as stack:
        engines = {
            "llama.cpp": stack.enter_context(llama_cpp(arguments.llama_server, arguments.gguf)),
            "Phalanx, 1 shard": stack.enter_context(phalanx(arguments.model, 1)),
            "Phalanx, 2 shards": stack.enter_context(phalanx(arguments.model, 2)),
            "transformers": transformers(arguments.model, tokenizer),
        }
        for engine in engines.values():
            engine(["".join(random.choices(words, k=64))], 8)
        rates: dict[str, dict[str, list[float]]] = {name: {work: [] for work in WORKLOADS} for name in engines}
        for _ in range(arguments.rounds):
            for work, (requests, input_len, output_len) in WORKLOADS.items():
                # New each round, or a prefix cache would do the work.
                prompts = ["".join(random.choices(words, k=input_len)) for _ in range(requests)]
                for name, engine in engines.items():
                    started = time.perf_counter()
                    counts = engine(prompts, output_len)
                    elapsed_s = time.perf_counter() - started
                    if counts != [(input_len, output_len)] * requests:
                        raise SystemExit(f"{name} did other work than was asked: {counts}")
                    rates[name][work].append(requests * (input_len if output_len == 1 else output_len) / elapsed_s)

    print(f"| tokens a second | {' | '.join(WORKLOADS)} |\n|{'---|' * (len(WORKLOADS) + 1)}")
    peer = {work: statistics.median(runs) for work, runs in rates["llama.cpp"].items()}
    for name, by_work in rates.items():
        medians = {work: statistics.median(runs) for work, runs in by_work.items()}
        print(f"| {name} | {' | '.join(f'{rate:.0f} ({rate / peer[work]:.2f})' for work, rate in medians.items())} |")
    write_results(arguments.output_json, "compare", {"model": arguments.model, "threads": THREADS}, rates)


if __name__ == "__main__":
    main()
