"""Phalanx, llama.cpp, OpenVINO GenAI and transformers in turn, on the same cores and the same prompts.

    python -m benchmarks.compare --llama-bin DIR --llama-converter FILE [--write-page docs/performance.md]

docs/performance.md has the method, and how to build a fair llama.cpp.
"""

import argparse
import asyncio
import contextlib
import json
import math
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from benchmarks.comparison import engines, report, shapes
from benchmarks.comparison.limits import Limits, has_bfloat16_dots
from benchmarks.comparison.overheads import measure_overheads
from benchmarks.comparison.same_bits import check_same_bits
from benchmarks.comparison.turns import Contest, take_turns
from benchmarks.comparison.workloads import (
    CHAT,
    CHAT_SAMPLED,
    COPY,
    DICE,
    ONE,
    PLAIN_INPUT_LENS,
    PREFILL,
    PROSE,
    PROSE_SIXTEEN,
    WORKLOADS,
    tokens_of,
)
from phalanx.bench.deployment import Server
from phalanx.bench.results import check_writable, write_results
from tests.packing import save_packed

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
PARTS = ["plain", "openvino", "shards", "extras", "quantised", "copying", "writing", "drafter", "overheads"]
_STAGES = [{"shards", "writing"}, {"plain", "copying"}, {"quantised"}, {"drafter"}]
"""The parts whose engines are in memory together."""


async def compare(
    name: str, folder: Path, arguments: argparse.Namespace, deadline: float | None, limits: list[Limits]
) -> report.Rates:
    rates: report.Rates = defaultdict(dict)
    parts = set(arguments.parts) - (set() if name in arguments.draft_for else {"drafter"})
    # OpenVINO takes three times the weights, and each other engine about twice.
    if not (has_room := 10 * weight_bytes(folder) < psutil.virtual_memory().available):
        print(f"{name} is large, so its peers run one by one, with no extras or copying.", file=sys.stderr)
    stages_left = sum(bool(stage & parts) for stage in _STAGES) + (not has_room and "openvino" in parts)

    async def measure(*groups: tuple[dict[str, engines.Engine], Iterable[str]]) -> list[Limits]:
        nonlocal stages_left
        contests = [Contest(dict(running), w) for running, works in groups for w in works if w in arguments.workloads]
        own_deadline = deadline and time.monotonic() + (deadline - time.monotonic()) / stages_left
        stages_left -= 1
        limits.extend(found := await take_turns(contests, arguments.rounds, own_deadline, rates))
        return found

    def ours(model: Path, shards: int, *flags: str, guesses: bool = False) -> engines.Engine:
        server = engines.phalanx(model, shards, *engines.SMALL_CACHE, *flags, *[] if guesses else ["--no-speculation"])
        return engines.in_turns(stack.enter_context(server))

    def file(kind: str) -> Path:
        return engines.gguf(folder, name, kind, arguments.llama_bin, arguments.llama_converter, arguments.gguf_cache)

    def theirs(kind: str, *flags: str) -> engines.Engine:
        return stack.enter_context(engines.llama_cpp(arguments.llama_bin, file(kind), *flags))

    usual_type = "BF16" if has_bfloat16_dots() else "F16"
    with contextlib.ExitStack() as stack:
        if parts & _STAGES[0]:
            usual, groups = {report.USUAL: ours(folder, 1)}, []
            if "shards" in parts:
                groups.append((usual | {report.TWO_SHARDS: ours(folder, 2)}, [*PLAIN_INPUT_LENS]))
            if "writing" in parts:
                groups.append((usual | {report.GUESSING: ours(folder, 1, guesses=True)}, [PROSE, DICE, PROSE_SIXTEEN]))
            await measure(*groups)
    with contextlib.ExitStack() as stack:
        if parts & _STAGES[1]:
            plain, found = PLAIN_INPUT_LENS if "plain" in parts else {}, []
            running = {"Phalanx": (phalanx := ours(folder, 1))}
            if not has_room and "openvino" in parts:
                with engines.llama_cpp(arguments.llama_bin, file(usual_type)) as llama:
                    found = await measure(({report.BESIDE_LLAMA: phalanx, f"llama.cpp, {usual_type}": llama}, plain))
            else:
                types = ("F16", "BF16") if has_room else [usual_type]
                running |= {f"llama.cpp, {kind}": theirs(kind) for kind in types}
            if "openvino" in parts:
                running[report.PEERS[2]] = engines.openvino(folder, file("F16"))
            extras, guessing = {}, {}
            if {"plain", "extras"} <= parts and has_room:
                extras = {"transformers": engines.transformers(folder)}
                extras[report.FOREIGN] = ours(folder, 1, "--model-impl", "transformers")
            if "copying" in parts and has_room:
                guessing = {report.GUESSING: ours(folder, 1, guesses=True)}
                guessing[report.LLAMA_GUESSING] = theirs(usual_type, *engines.LLAMA_NGRAM)
            found += await measure((running | extras, plain), (running | guessing, [COPY] if guessing else []))
            if json.loads((folder / "config.json").read_text())["model_type"] == "llama":
                for work in plain.keys() & arguments.workloads:
                    sizes = WORKLOADS[work].requests, plain[work], WORKLOADS[work].output_len
                    rates[report.LIMIT][work] = [tokens_of(work) / each.seconds(folder, *sizes) for each in found]
            del running, extras
    with contextlib.ExitStack() as stack:
        if "quantised" in parts:
            packed = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            save_packed(folder, packed, "awq", group_size=64)
            running = {"Phalanx, int8": ours(folder, 1, "-q", "int8"), "llama.cpp, Q8_0": theirs("Q8_0")}
            running |= {"Phalanx, int4": ours(packed, 1, "-q", "int8"), "llama.cpp, Q4_0": theirs("Q4_0")}
            await measure((running, [ONE, PREFILL]))
    if "drafter" in parts:
        with contextlib.ExitStack() as stack:
            await measure((start_drafting(stack, name, folder, arguments), [CHAT, CHAT_SAMPLED]))
    return rates


def start_drafting(
    stack: contextlib.ExitStack, name: str, folder: Path, arguments: argparse.Namespace
) -> dict[str, engines.Engine]:
    """Phalanx with no drafter, a good one and a useless one, once their bits have been found equal, and llama.cpp."""

    def ours(*flags: str) -> Server:
        small_cache = "--max-model-len", "2048", "--kv-cache-memory-bytes", str(1 << 29)
        return stack.enter_context(engines.phalanx(folder, 1, *small_cache, *flags))

    def file(model: Path, name: str, kind: str = "BF16" if has_bfloat16_dots() else "F16") -> Path:
        return engines.gguf(model, name, kind, arguments.llama_bin, arguments.llama_converter, arguments.gguf_cache)

    small, servers = find_model(arguments.drafter, arguments.gguf_cache), {"Phalanx": ours("--no-speculation")}
    small_name = arguments.drafter.split("/")[-1]
    useless = shapes.scramble(small, arguments.gguf_cache / f"{small_name}-scrambled")
    for title, model in zip(report.DRAFTING, (small, useless), strict=True):
        servers[title] = ours("--speculative-config", json.dumps({"model": str(model)}))
    for work in (CHAT, CHAT_SAMPLED):
        check_same_bits(servers["Phalanx"], [servers[title] for title in report.DRAFTING], work)
    running = {title: engines.in_turns(server, chat=True) for title, server in servers.items()}
    # Phalanx keeps its drafter in 8 bits too.
    drafter = "--spec-type", "draft-simple", "-md", str(file(small, small_name, "Q8_0"))
    for title, flags in zip(report.LLAMA_DRAFTING, engines.LLAMA_DRAFTS, strict=True):
        server = engines.llama_cpp(
            arguments.llama_bin, file(folder, name), *engines.LLAMA_ONE_CHAT, *drafter, *flags, chat=True
        )
        running[title] = stack.enter_context(server)
    return running


def weight_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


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
    parser.add_argument("--minutes", type=float, help="in place of --rounds: as many as fit, and at least one")
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=PARTS,
        default=PARTS,
        help="extras are transformers and --model-impl transformers; copying and writing are with speculation",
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
    arguments, started = parser.parse_args(), time.monotonic()
    # So that the servers are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    check_writable(arguments.output_json)
    arguments.gguf_cache.mkdir(parents=True, exist_ok=True)
    folders = {model.split("/")[-1]: find_model(model, arguments.gguf_cache) for model in arguments.models}

    results, limits = json.loads(arguments.add_to.read_text())["results"] if arguments.add_to else {"rates": {}}, []
    if "overheads" in arguments.parts:
        results["overheads"] = asyncio.run(measure_overheads(next(iter(folders.values())), arguments.rounds))
    # A larger model gets more time, and fewer rounds.
    shares = [math.sqrt(weight_bytes(folder)) for folder in folders.values()]
    for index, (name, folder) in enumerate(folders.items()):
        now, share = time.monotonic(), shares[index] / sum(shares[index:])
        deadline = now + share * (started + 60 * arguments.minutes - now) if arguments.minutes else None
        for engine, by_work in asyncio.run(compare(name, folder, arguments, deadline, limits)).items():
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
