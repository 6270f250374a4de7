"""Phalanx, llama.cpp, OpenVINO GenAI and transformers in turn, on the same cores and the same prompts.

    python -m benchmarks.compare --llama-bin DIR --llama-converter FILE [--write-page docs/performance.md]

docs/performance.md has the method, and how to build a fair llama.cpp.
"""

import argparse
import asyncio
import contextlib
import json
import random
import signal
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.comparison import engines, report, shapes
from benchmarks.comparison.limits import Limits, has_bfloat16_dots, measure_limits
from benchmarks.comparison.overheads import measure_overheads
from benchmarks.comparison.same_bits import check_same_bits
from benchmarks.comparison.workloads import (
    CHAT,
    CHAT_SAMPLED,
    COPY,
    ONE,
    PLAIN_INPUT_LENS,
    PREFILL,
    PROSE,
    PROSE_SIXTEEN,
    WORKLOADS,
    tokens_of,
)
from phalanx.bench.deployment import Server
from phalanx.bench.load import random_prompt
from phalanx.bench.results import check_writable, write_results
from phalanx.bench.summary import span_s
from tests.packing import save_packed

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
SETTLE_S = 0.6
"""Between turns, so that what one engine does once it is idle does not slow the next."""
PARTS = ["plain", "openvino", "extras", "quantised", "speculation", "drafter", "overheads"]


async def take_turns(
    running: dict[str, engines.Engine], works: list[str], rounds: int, rates: report.Rates, limits: list[Limits]
) -> None:
    for engine in running.values():
        await engine([random_prompt(random.Random(), 64)], 8, 0)
    for round in range(rounds):
        limits.append(measure_limits())
        # One request is quick, and its ratio is the closest, so it takes three turns a round.
        for turn, work in enumerate(works + [ONE] * 2 * (ONE in works)):
            requests, prompt, output_len, temperature = WORKLOADS[work]
            prompts, input_lens = [prompt() for _ in range(requests)], None
            for name, engine in list(running.items())[:: -1 if (round + turn) % 2 else 1]:
                # It takes as long as the others together, and is never close.
                if name == "transformers" and round:
                    continue
                await asyncio.sleep(SETTLE_S)
                traces = await engine(prompts, output_len, temperature)
                input_lens = input_lens or [trace.prompt_tokens for trace in traces]
                done = [(trace.prompt_tokens, trace.output_tokens, trace.error) for trace in traces]
                if done != [(length, output_len, "") for length in input_lens]:
                    raise SystemExit(f"{name} did other work than was asked: {done}")
                rate = tokens_of(work) / span_s(traces)
                rates[name].setdefault(work, []).append(rate)
                print(f"{work}: {name}: {rate:.1f}", file=sys.stderr)


async def compare(name: str, folder: Path, arguments: argparse.Namespace, limits: list[Limits]) -> report.Rates:
    rates: report.Rates = defaultdict(dict)
    parts, rounds = arguments.parts, arguments.rounds

    async def measure(running: dict[str, engines.Engine], *works: str) -> None:
        if chosen := [work for work in works if work in arguments.workloads]:
            await take_turns(running, chosen, rounds, rates, limits)

    def ours(model: Path, shards: int, *flags: str, guesses: bool = False) -> engines.Engine:
        server = engines.phalanx(model, shards, *flags, *[] if guesses else ["--no-speculation"])
        return engines.at_address(stack.enter_context(server).address("http"))

    def file(kind: str) -> Path:
        return engines.gguf(folder, name, kind, arguments.llama_bin, arguments.llama_converter, arguments.gguf_cache)

    def theirs(kind: str, *flags: str) -> engines.Engine:
        return stack.enter_context(engines.llama_cpp(arguments.llama_bin, file(kind), *flags))

    with contextlib.ExitStack() as stack:
        if "plain" in parts or "speculation" in parts:
            peers = {report.PEERS[0]: theirs("F16"), report.PEERS[1]: theirs("BF16")}
            if "openvino" in parts:
                peers[report.PEERS[2]] = engines.openvino(folder, file("F16"))
            plain = {"Phalanx": ours(folder, 1)}
        if "plain" in parts:
            extras = {}
            if "extras" in parts:
                extras = {"Phalanx, 2 shards": ours(folder, 2), "transformers": engines.transformers(folder)}
                extras[report.FOREIGN] = ours(folder, 1, "--model-impl", "transformers")
            await measure(plain | peers | extras, *PLAIN_INPUT_LENS)
            is_llama = json.loads((folder / "config.json").read_text())["model_type"] == "llama"
            for work, input_len in PLAIN_INPUT_LENS.items():
                if not (is_llama and work in arguments.workloads):
                    continue
                sizes = WORKLOADS[work].requests, input_len, WORKLOADS[work].output_len
                rates[report.LIMIT][work] = [
                    tokens_of(work) / each.seconds(folder, *sizes) for each in limits[-rounds:]
                ]
        if "speculation" in parts:
            plain[report.GUESSING] = ours(folder, 1, guesses=True)
            peers[report.LLAMA_GUESSING] = theirs("BF16" if has_bfloat16_dots() else "F16", *engines.LLAMA_NGRAM)
            await measure(plain | peers, COPY)
            await measure(plain, PROSE, PROSE_SIXTEEN)
    with contextlib.ExitStack() as stack:
        if "quantised" in parts:
            packed = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            save_packed(folder, packed, "awq", group_size=64)
            running = {"Phalanx, int8": ours(folder, 1, "-q", "int8"), "llama.cpp, Q8_0": theirs("Q8_0")}
            running |= {"Phalanx, int4": ours(packed, 1, "-q", "int8"), "llama.cpp, Q4_0": theirs("Q4_0")}
            await measure(running, ONE, PREFILL)
    if "drafter" in parts and name in arguments.draft_for:
        with contextlib.ExitStack() as stack:
            await measure(start_drafting(stack, name, folder, arguments), CHAT, CHAT_SAMPLED)
    return rates


def start_drafting(
    stack: contextlib.ExitStack, name: str, folder: Path, arguments: argparse.Namespace
) -> dict[str, engines.Engine]:
    """Phalanx without a drafter and with one, once their bits have been found equal, and llama.cpp with it."""

    def ours(*flags: str) -> Server:
        small_cache = "--max-model-len", "2048", "--kv-cache-memory-bytes", str(1 << 29)
        return stack.enter_context(engines.phalanx(folder, 1, *small_cache, *flags))

    def file(model: Path, name: str) -> Path:
        kind = "BF16" if has_bfloat16_dots() else "F16"
        return engines.gguf(model, name, kind, arguments.llama_bin, arguments.llama_converter, arguments.gguf_cache)

    small, servers = find_model(arguments.drafter, arguments.gguf_cache), {"Phalanx": ours("--no-speculation")}
    for title, quantization in zip(report.DRAFTING, (None, "int8"), strict=True):
        servers[title] = ours("--speculative-config", json.dumps({"model": str(small), "quantization": quantization}))
    for work in (CHAT, CHAT_SAMPLED):
        check_same_bits(servers["Phalanx"], [servers[title] for title in report.DRAFTING], work)
    running = {title: engines.at_address(server.address("http"), chat=True) for title, server in servers.items()}
    drafter = "--spec-type", "draft-simple", "-md", str(file(small, arguments.drafter.split("/")[-1]))
    for title, flags in zip(report.LLAMA_DRAFTING, engines.LLAMA_DRAFTS, strict=True):
        server = engines.llama_cpp(
            arguments.llama_bin, file(folder, name), *engines.LLAMA_ONE_CHAT, *drafter, *flags, chat=True
        )
        running[title] = stack.enter_context(server)
    return running


def find_model(model: str, cache: Path) -> Path:
    if model in shapes.SHAPES:
        return shapes.build(model, cache)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"hub names, or {', '.join(shapes.SHAPES)}")
    parser.add_argument("--llama-bin", type=Path, required=True, help="the folder of llama-server and llama-quantize")
    parser.add_argument("--llama-converter", type=Path, required=True, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--gguf-cache", type=Path, default=Path("build/gguf"), help="also holds the random models")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=PARTS,
        default=PARTS,
        help="extras are 2 shards, transformers, and --model-impl transformers",
    )
    parser.add_argument("--drafter", default=MODELS[0], help="the draft model of the part `drafter`")
    parser.add_argument(
        "--draft-for", nargs="+", default=["SmolLM2-1.7B-Instruct"], help="that part's models, without their owners"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument(
        "--add-to", type=Path, help="an earlier --output-json, whose other models and workloads to keep"
    )
    parser.add_argument("--write-page", type=Path, help="a page whose table and plot to replace")
    parser.add_argument("--output-json")
    arguments = parser.parse_args()
    # So that the servers are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    check_writable(arguments.output_json)
    arguments.gguf_cache.mkdir(parents=True, exist_ok=True)
    folders = {model.split("/")[-1]: find_model(model, arguments.gguf_cache) for model in arguments.models}

    results, limits = json.loads(arguments.add_to.read_text())["results"] if arguments.add_to else {"rates": {}}, []
    if "overheads" in arguments.parts:
        results["overheads"] = asyncio.run(measure_overheads(next(iter(folders.values())), arguments.rounds))
    for name, folder in folders.items():
        for engine, by_work in asyncio.run(compare(name, folder, arguments, limits)).items():
            results["rates"].setdefault(name, {}).setdefault(engine, {}).update(by_work)
        results["limits"] = Limits(*map(statistics.median, zip(*limits, strict=True)))._asdict()
        write_results(
            arguments.output_json, "compare", {"models": arguments.models, "threads": engines.THREADS}, results
        )
    print(report.tables(results))
    if arguments.write_page:
        report.write_page(results, arguments.write_page)


if __name__ == "__main__":
    main()
