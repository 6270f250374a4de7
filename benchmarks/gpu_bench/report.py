"""Turns the measured figures into shares and ratios, and prints them."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpu_bench import choices
from gpu_bench.profiled_worker import LONG_GAP_US
from gpu_bench.shape import Shape
from phalanx.scheduler.telemetry.tuning import render as render_tuning

Results = Mapping[str, Mapping[str, Any]]

_SHARES = {
    "decode": "batch-1 decode, of the measured bandwidth",
    "decode_rated": "batch-1 decode, of the card's rated bandwidth",
    "prefill": "prefill, of the cuBLAS peak",
    "attention": "decode attention, of the measured bandwidth",
    "idle": "device idle in a full batch",
    "mixed_idle": "device idle in mixed traffic",
}
_IDLE = {"idle": "a full batch", "mixed_idle": "mixed traffic"}
_SPEEDS = {"decode": "batch-1 decode", "prefill": "prefill", "batch": "a full batch"}
_NOT_ENGINES = ("limits", "attention", "ahead")


def shares(results: Results, shape: Shape) -> dict[str, float]:
    """Each one whose figures were measured."""
    limits, ours, attention = (results.get(name, {}) for name in ("limits", "default", "attention"))
    found = {}
    if "bytes_per_s" in limits and "decode_tokens_per_s" in ours:
        found["decode"] = ours["decode_tokens_per_s"] * shape.decode_bytes / limits["bytes_per_s"]
    if (rated := choices.rated_bandwidth(ours.get("tuning"))) and "decode_tokens_per_s" in ours:
        found["decode_rated"] = ours["decode_tokens_per_s"] * shape.decode_bytes / rated
    if "flops_per_s" in limits and "prefill_tokens_per_s" in ours:
        prefills_per_s = ours["prefill_tokens_per_s"] / shape.prefill_len
        found["prefill"] = prefills_per_s * shape.prefill_flops / limits["flops_per_s"]
    if limits and attention:
        found["attention"] = attention["bytes_per_s"] / limits["bytes_per_s"]
    return found | {name: ours[name]["share"] for name in _IDLE if name in ours}


def ratios(results: Results) -> dict[str, dict[str, float]]:
    """Each other engine's speeds, over those of the default server with 16-bit weights."""
    ours, keys = results.get("default", {}), {name: f"{name}_tokens_per_s" for name in _SPEEDS}
    return {
        engine: {name: figures[key] / ours[key] for name, key in keys.items() if key in figures and key in ours}
        for engine, figures in results.items()
        if engine not in ("default", *_NOT_ENGINES)
    }


def headlines(results: Results, shape: Shape) -> Iterator[str]:
    """One line for each main figure that is known. A line never changes once its figure has been measured."""
    if len(limits := results.get("limits", {})) == 2:
        yield f"measured limits: {limits['bytes_per_s'] / 1e9:,.0f} GB/s, {limits['flops_per_s'] / 1e12:,.1f} TFLOP/s"
    for name, share in shares(results, shape).items():
        rate = results.get("default", {}).get(f"{name}_tokens_per_s")
        yield f"{_SHARES[name]}: {share:.1%}" + (f" ({rate:,.0f} tokens a second)" if rate else "")
    for engine, found in ratios(results).items():
        for name, ratio in found.items():
            yield f"{engine}, {_SPEEDS[name]}: {ratio:.2f} times the default's speed"
    for engine, tuning in results.get("ahead", {}).items():
        yield f"{engine}, with one layer on a shared card: {choices.summarise(tuning)}"
    for engine, figures in results.items():
        if "tuning" in figures:
            yield f"{engine}: ready in {figures['ready_s']:.0f} s; {choices.summarise(figures['tuning'])}"
        if "fallbacks" in figures:
            yield f"FAILED: the {engine} server ran on fallbacks, and not on the tuned kernels: {figures['fallbacks']}"


def render(results: Results, shape: Shape) -> str:
    columns = {
        "decode_tokens_per_s": "batch-1 decode",
        "batch_tokens_per_s": f"batch of {shape.batch}",
        "prefill_tokens_per_s": f"prefill of {shape.prefill_len:,}",
        "mixed_tokens_per_s": "mixed traffic",
    }
    headings = ["tokens a second", *columns.values(), "ready in", "idle"]
    lines = [f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]
    ours = results.get("default", {})
    for name, figures in results.items():
        if name not in _NOT_ENGINES:
            cells = [_rate(figures.get(column), ours.get(column)) for column in columns]
            cells.append(f"{figures['ready_s']:.1f} s" if "ready_s" in figures else "-")
            cells.append(f"{figures['idle']['share']:.1%}" if "idle" in figures else "-")
            lines.append(f"| {name} | {' | '.join(cells)} |")

    chosen = [
        line
        for engine, figures in results.items()
        if figures.get("tuning")
        for line in (f"The kernels of the {engine} server:", *render_tuning(figures["tuning"]), "")
    ]
    return "\n".join([*chosen, *lines, "", *headlines(results, shape), *_remarks(results)]).rstrip()


def _remarks(results: Results) -> Iterator[str]:
    ours = results.get("default", {})
    for key, label in _IDLE.items():
        if idle := ours.get(key):
            yield (
                f"In {label}, gaps of over {LONG_GAP_US} us, as when the device waits for the host, take "
                f"{idle['long_gap_share']:.1%}. A step takes {1000 * idle['profiled_step_s']:.2f} ms under the "
                f"profiler, and {1000 * idle['step_s']:.2f} ms without it."
            )
    if mixed := ours.get("mixed_idle"):
        yield (
            f"A step of mixed traffic has {mixed['sequences_per_step']:.1f} sequences on average, and "
            f"{mixed['prefill_step_share']:.0%} of its steps have a prefill."
        )
    if "recovery_pause_s" in ours:
        yield f"When the worker is killed under a full batch, streams pause for {ours['recovery_pause_s']:.1f} s."
    if recovery := ours.get("recovery"):
        phases = ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in recovery["phases_s"].items())
        tokens = "{kept_tokens:,} tokens were kept, and {recomputed_tokens:,} recomputed".format(**recovery)
        yield f"{tokens}. In seconds: {phases}."


def _rate(rate: float | None, ours: float | None) -> str:
    return "-" if rate is None else f"{rate:,.0f}" + (f" ({rate / ours:.2f})" if ours else "")
