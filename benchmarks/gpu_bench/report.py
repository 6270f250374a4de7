"""Holds the figures against the targets, and prints them."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpu_bench.profiled_worker import LONG_GAP_US
from gpu_bench.shape import Shape

Results = Mapping[str, Mapping[str, Any]]

_TARGETS = {
    "decode": ("batch-1 decode, of the bandwidth", "at least", 0.80),
    "prefill": ("prefill, of the cuBLAS peak", "at least", 0.65),
    "attention": ("decode attention, of the bandwidth", "at least", 0.80),
    "idle": ("device idle in a full batch", "under", 0.03),
    "mixed_idle": ("device idle in mixed traffic", "under", 0.03),
}
_IDLE = {"idle": "a full batch", "mixed_idle": "mixed traffic"}


def shares(results: Results, shape: Shape) -> dict[str, float]:
    """For each target whose figures were measured."""
    limits, ours, attention = (results.get(name, {}) for name in ("limits", "default", "attention"))
    found = {}
    if limits and "decode_tokens_per_s" in ours:
        found["decode"] = ours["decode_tokens_per_s"] * shape.decode_bytes / limits["bytes_per_s"]
    if limits and "prefill_tokens_per_s" in ours:
        prefills_per_s = ours["prefill_tokens_per_s"] / shape.prefill_len
        found["prefill"] = prefills_per_s * shape.prefill_flops / limits["flops_per_s"]
    if limits and attention:
        found["attention"] = attention["bytes_per_s"] / limits["bytes_per_s"]
    return found | {name: ours[name]["share"] for name in _IDLE if name in ours}


def render(results: Results, shape: Shape, judged: bool) -> str:
    lines = []
    if limits := results.get("limits"):
        bandwidth, peak = limits["bytes_per_s"] / 1e9, limits["flops_per_s"] / 1e12
        lines += [f"Measured limits: {bandwidth:,.0f} GB/s, {peak:,.1f} TFLOP/s", ""]

    lines += ["| | measured | target on an H100 |", "|---|---|---|"]
    found = shares(results, shape)
    for name, (label, side, target) in _TARGETS.items():
        measured, verdict = "not measured", ""
        if name in found:
            met = found[name] < target if side == "under" else found[name] >= target
            measured, verdict = f"{found[name]:.1%}", (": met" if met else ": MISSED") if judged else ""
        lines.append(f"| {label} | {measured} | {side} {target:.0%}{verdict} |")

    columns = {
        "decode_tokens_per_s": "batch-1 decode",
        "batch_tokens_per_s": f"batch of {shape.batch}",
        "prefill_tokens_per_s": f"prefill of {shape.prefill_len:,}",
        "mixed_tokens_per_s": "mixed traffic",
    }
    headings = ["tokens a second", *columns.values(), "ready in", "idle"]
    lines += ["", f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]
    ours = results.get("default", {})
    for name, figures in results.items():
        if name not in ("limits", "attention", "checkpoint"):
            cells = [_rate(figures.get(column), ours.get(column)) for column in columns]
            cells.append(f"{figures['ready_s']:.1f} s" if "ready_s" in figures else "-")
            cells.append(f"{figures['idle']['share']:.1%}" if "idle" in figures else "-")
            lines.append(f"| {name} | {' | '.join(cells)} |")

    return "\n".join([*lines, "", *_remarks(results)]).rstrip()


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
    for name, figures in results.items():
        if "fallbacks" in figures:
            yield f"FAILED: the {name} server ran on fallbacks, and not on the tuned kernels: {figures['fallbacks']}"


def _rate(rate: float | None, ours: float | None) -> str:
    return "-" if rate is None else f"{rate:,.0f}" + (f" ({rate / ours:.2f})" if ours else "")
