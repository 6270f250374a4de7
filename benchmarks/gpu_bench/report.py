"""Holds the figures against the targets, and prints them."""

from collections.abc import Mapping
from typing import Any

from gpu_bench.profiled_worker import LONG_GAP_US
from gpu_bench.shape import Shape

Results = Mapping[str, Mapping[str, Any]]

_TARGETS = {
    "decode": ("batch-1 decode, of the bandwidth", "at least", 0.80),
    "prefill": ("prefill, of the cuBLAS peak", "at least", 0.65),
    "attention": ("decode attention, of the bandwidth", "at least", 0.80),
    "idle": ("device idle in a full batch", "under", 0.03),
}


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
    if "idle" in ours:
        found["idle"] = ours["idle"]["share"]
    return found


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
    }
    lines += ["", f"| tokens a second | {' | '.join(columns.values())} | ready in | idle |", "|---" * 6 + "|"]
    ours = results.get("default", {})
    for name, figures in results.items():
        if name not in ("limits", "attention", "checkpoint"):
            cells = [_rate(figures.get(column), ours.get(column)) for column in columns]
            cells.append(f"{figures['ready_s']:.1f} s" if "ready_s" in figures else "-")
            cells.append(f"{figures['idle']['share']:.1%}" if "idle" in figures else "-")
            lines.append(f"| {name} | {' | '.join(cells)} |")

    if idle := ours.get("idle"):
        step_ms, profiled_ms = 1000 * idle["step_s"], 1000 * idle["profiled_step_s"]
        lines += [
            "",
            f"Gaps of over {LONG_GAP_US} us, as when the device waits for the host, take {idle['long_gap_share']:.1%}.",
            f"A full step takes {profiled_ms:.2f} ms under the profiler, and {step_ms:.2f} ms without it.",
        ]
    return "\n".join(lines)


def _rate(rate: float | None, ours: float | None) -> str:
    return "-" if rate is None else f"{rate:,.0f}" + (f" ({rate / ours:.2f})" if ours else "")
