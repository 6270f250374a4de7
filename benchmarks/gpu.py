"""Phalanx and transformers on one GPU, with random weights in the shape of Llama-3-8B, against the card's own limits.

    python benchmarks/gpu.py --output-json gpu.json
    python benchmarks/gpu.py --brief                        # only the speeds of 16-bit, FP8 and --deterministic
    python benchmarks/gpu.py --shape tiny --device cpu      # a rehearsal, whose figures mean nothing

It needs no network, and 34 GB in $TMPDIR. docs/performance.md has the method.
"""

import argparse
import dataclasses
import functools
import gc
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import torch

# So that it runs from a source tree in which nothing is installed.
sys.path.insert(1, str(Path(__file__).resolve().parent.parent))

from gpu_bench import card, engines, report
from gpu_bench.checkpoints import Checkpoints, checkpoint_bytes
from gpu_bench.engines import MODES
from gpu_bench.shape import SHAPES

from phalanx.bench.results import check_writable, write_results
from phalanx.errors import ConfigError

BRIEF_ENGINES = ("default", "fp8", "deterministic")
ENGINES = (*BRIEF_ENGINES, "fp8-rows", "transformers", "enforce-eager")
"""What matters most goes first, in case the time runs out."""

Part = Callable[[], Iterable[tuple[str, Any]]]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--layers", type=int, help="fewer layers, for a card with less than 24 GB")
    parser.add_argument("--engines", nargs="+", choices=ENGINES)
    parser.add_argument("--brief", action="store_true", help="no mixed traffic, profile or recovery; three engines")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="keeps the weights here for later runs")
    parser.add_argument("--prepare", action="store_true", help="only writes --checkpoints, and compiles the kernels")
    parser.add_argument("--time-limit", type=int, default=540, metavar="SECONDS", help="then it reports what it has")
    parser.add_argument("--output-json")
    arguments = parser.parse_args()
    if arguments.time_limit < 1 or (arguments.layers is not None and arguments.layers < 1):
        parser.error("--layers and --time-limit must be 1 or more")
    if arguments.prepare and not arguments.checkpoints:
        parser.error("--prepare needs --checkpoints")
    arguments.engines = arguments.engines or (BRIEF_ENGINES if arguments.brief else ENGINES)
    return arguments


def check_room(models: Checkpoints, codings: set[str]) -> None:
    try:
        models.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"The folder {models.folder} cannot be made: {error.strerror}.") from None
    needed = sum(checkpoint_bytes(models.shape, coding) for coding in codings if not models.has(coding))
    if (free := shutil.disk_usage(models.folder).free) < 1.05 * needed:
        raise ConfigError(
            f"The weights take {needed / 1e9:.1f} GB, and {models.folder} has {free / 1e9:.1f} GB free; set TMPDIR "
            "or --checkpoints, or lower --layers."
        )
    largest = max(checkpoint_bytes(models.shape, coding) for coding in codings)
    if models.device.type == "cuda" and (free := torch.cuda.mem_get_info(models.device)[0]) < 1.3 * largest:
        raise ConfigError(
            f"The weights take {largest / 1e9:.1f} GB, and the GPU has {free / 1e9:.1f} GB free for them and a cache; "
            "lower --layers."
        )


def measure(
    parts: dict[str, Part], time_limit_s: int, save: Callable[[report.Results, list[str]], None]
) -> tuple[report.Results, list[str]]:
    """The figures, and the parts that failed. A GPU may be hard to come by, so one failure does not end the run.

    No signal interrupts a call that hangs in the driver. So after each figure, `save` is given what would be returned
    if the process were killed then.
    """

    def unfinished() -> list[str]:
        return list(dict.fromkeys([*failed, *list(parts)[max(len(results) - 1, 0) :]]))

    def stop(number: int, _: object) -> NoReturn:
        raise KeyboardInterrupt("out of time" if number == signal.SIGALRM else "terminated")

    signal.signal(signal.SIGALRM, stop)
    signal.signal(signal.SIGTERM, stop)
    signal.alarm(time_limit_s)
    results: dict[str, dict[str, Any]] = {}
    failed: list[str] = []
    started = time.monotonic()
    try:
        for name, part in parts.items():
            results[name] = {}
            try:
                for key, value in part():
                    results[name][key] = value
                    print(f"{time.monotonic() - started:4.0f} s  {name}: {key} = {value!s:.200}", flush=True)
                    save(results, unfinished())
            except Exception:
                traceback.print_exc()
                failed.append(name)
            # The next server needs the memory.
            gc.collect()
            torch.cuda.empty_cache()
    except (KeyboardInterrupt, RuntimeError) as error:
        print(f"Stopped: {error}", file=sys.stderr)
        failed = unfinished()
    signal.alarm(0)
    return results, failed


def plan(arguments: argparse.Namespace, models: Checkpoints) -> dict[str, Part]:
    if arguments.prepare:
        modes = {which: MODES[which] for which in arguments.engines if which in MODES}
        return {"ahead": lambda: engines.prepare(models, modes)}
    on_card = models.shape, models.device, models.dtype
    parts: dict[str, Part] = {"limits": lambda: card.limits(*on_card).items()}
    if not arguments.brief:
        parts["attention"] = lambda: card.decode_attention(*on_card).items()
    for which in arguments.engines:
        if which in MODES:
            parts[which] = functools.partial(engines.phalanx, models, MODES[which], arguments.brief)
        else:
            parts[which] = functools.partial(engines.transformers, models)
    return parts


def main() -> int:
    arguments = parse()
    check_writable(arguments.output_json)
    device, dtype, name = torch.device("cpu"), "bfloat16", "the CPU"
    if arguments.device == "cuda":
        if not torch.cuda.is_available():
            raise ConfigError(
                "torch finds no GPU; `phalanx doctor` says why. To rehearse, add --shape tiny --device cpu."
            )
        device, name = torch.device("cuda", 0), torch.cuda.get_device_name(0)
        dtype = "bfloat16" if torch.cuda.get_device_capability(0) >= (8, 0) else "float16"
    shape = SHAPES[arguments.shape]
    shape = dataclasses.replace(shape, layers=arguments.layers or shape.layers)
    print(f"{arguments.shape} with {shape.layers} layers, {dtype}, on {name}, torch {torch.__version__}", flush=True)

    told: set[str] = set()

    def save(results: report.Results, failed: list[str]) -> None:
        # A bundle's stage puts these lines in its summary.
        for line in report.headlines(results, shape):
            if line not in told:
                told.add(line)
                print(f"Result: {line}", flush=True)
        settings = {"device": name, "dtype": dtype, "torch": str(torch.__version__), **dataclasses.asdict(shape)}
        derived = {"shares": report.shares(results, shape), "ratios": report.ratios(results), "failed": failed}
        write_results(arguments.output_json, "gpu", settings, {**results, **derived})

    with tempfile.TemporaryDirectory(prefix="phalanx-gpu-") as folder:
        models = Checkpoints((arguments.checkpoints or Path(folder)).resolve(), shape, device, dtype)
        check_room(models, {MODES.get(which, MODES["default"]).coding for which in arguments.engines})
        results, failed = measure(plan(arguments, models), arguments.time_limit, save)
        save(results, failed)

    if not arguments.prepare:
        print("\n" + report.render(results, shape))
    if failed:
        print(f"\nFailed or not finished: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ConfigError as error:
        sys.exit(str(error))
