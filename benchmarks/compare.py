"""Phalanx, llama.cpp and transformers in turn, on the same cores and the same prompts.

    python -m benchmarks.compare --llama-bin DIR --llama-converter FILE [--write-page docs/performance.md]

docs/performance.md has the method, and how to build a fair llama.cpp.
"""

import argparse
import asyncio
import contextlib
import random
import signal
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.comparison import engines, report
from benchmarks.comparison.limits import Limits, measure_limits
from benchmarks.comparison.overheads import measure_overheads
from phalanx.bench.load import random_prompt, summarise
from phalanx.bench.results import check_writable, write_results
from tests.packing import save_packed

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
WORKLOADS = {"1 request": (1, 128, 128), "16 requests": (16, 128, 128), "Prefill of 1,024": (1, 1024, 1)}
"""Requests, tokens in, tokens out."""
LIMIT = "The machine's limit"


def tokens_of(requests: int, input_len: int, output_len: int) -> int:
    return requests * (input_len if output_len == 1 else output_len)


async def take_turns(
    running: dict[str, engines.Engine], works: list[str], rounds: int, rates: report.Rates, limits: list[Limits]
) -> None:
    for engine in running.values():
        await engine([random_prompt(random.Random(), 64)], 8)
    for round in range(rounds):
        limits.append(measure_limits())
        for work in works:
            # New each round, or a prefix cache would do the work.
            requests, input_len, output_len = WORKLOADS[work]
            prompts = [random_prompt(random.Random(), input_len) for _ in range(requests)]
            for name, engine in running.items():
                # It takes as long as the others together, and is never close.
                if name == "transformers" and round:
                    continue
                traces = await engine(prompts, output_len)
                if {(t.prompt_tokens, t.output_tokens, t.error) for t in traces} != {(input_len, output_len, "")}:
                    raise SystemExit(f"{name} did other work than was asked: {summarise(traces)}")
                rate = tokens_of(*WORKLOADS[work]) * summarise(traces)["requests_per_s"] / requests
                rates[name].setdefault(work, []).append(rate)
                print(f"{work}: {name}: {rate:.1f}", file=sys.stderr)


async def compare(name: str, folder: Path, arguments: argparse.Namespace, limits: list[Limits]) -> report.Rates:
    rates: report.Rates = defaultdict(dict)

    def ours(*flags: object) -> engines.Engine:
        return engines.at_address(stack.enter_context(engines.phalanx(*flags)).address("http"))

    def theirs(kind: str) -> engines.Engine:
        path = engines.gguf(folder, name, kind, arguments.llama_bin, arguments.llama_converter, arguments.gguf_cache)
        return stack.enter_context(engines.llama_cpp(arguments.llama_bin, path))

    with contextlib.ExitStack() as stack:
        running = {"Phalanx, 2 shards": ours(folder, 2), "Phalanx": ours(folder, 1), report.BASELINE: theirs("F16")}
        running["transformers"] = engines.transformers(folder)
        await take_turns(running, [*WORKLOADS], arguments.rounds, rates, limits)
    for work, sizes in WORKLOADS.items():
        rates[LIMIT][work] = [tokens_of(*sizes) / each.seconds(folder, *sizes) for each in limits[-arguments.rounds :]]
    with contextlib.ExitStack() as stack:
        save_packed(folder, packed := Path(stack.enter_context(tempfile.TemporaryDirectory())), "awq", group_size=64)
        running = {"Phalanx, int8": ours(folder, 1, "-q", "int8"), "llama.cpp, Q8_0": theirs("Q8_0")}
        running |= {"Phalanx, int4": ours(packed, 1, "-q", "int8"), "llama.cpp, Q4_0": theirs("Q4_0")}
        await take_turns(running, ["1 request"], arguments.rounds, rates, limits)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help="hub names of Llama models")
    parser.add_argument("--llama-bin", type=Path, required=True, help="the folder of llama-server and llama-quantize")
    parser.add_argument("--llama-converter", type=Path, required=True, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--gguf-cache", type=Path, default=Path("build/gguf"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--write-page", type=Path, help="a page whose table and plot to replace")
    parser.add_argument("--output-json")
    arguments = parser.parse_args()
    # So that the servers are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    check_writable(arguments.output_json)
    arguments.gguf_cache.mkdir(parents=True, exist_ok=True)
    files = ["*.json", "*.safetensors"]
    folders = {model.split("/")[-1]: Path(snapshot_download(model, allow_patterns=files)) for model in arguments.models}

    overheads = asyncio.run(measure_overheads(next(iter(folders.values())), arguments.rounds))
    print(overheads, file=sys.stderr)
    results, limits = {"overheads": overheads, "rates": {}}, []
    for name, folder in folders.items():
        results["rates"][name] = asyncio.run(compare(name, folder, arguments, limits))
        results["limits"] = Limits(*map(statistics.median, zip(*limits, strict=True)))._asdict()
        write_results(
            arguments.output_json, "compare", {"models": arguments.models, "threads": engines.THREADS}, results
        )
    print(report.tables(results))
    if arguments.write_page:
        report.write_page(results, arguments.write_page)


if __name__ == "__main__":
    main()
