"""Reads the `tuning` part of a server's /status."""

from collections.abc import Mapping
from typing import Any

Tuning = Mapping[str, Any]


def summarise(tuning: Tuning) -> str:
    """One line: how long choosing took, and what came of it."""
    if not tuning["enabled"]:
        return "no kernel was timed"
    cases = [case for card in tuning["cards"] for case in card["cases"].values()]
    timings = [timing for case in cases for sizes in case["ranges"] for timing in sizes["timings"]]
    cached, partial = (sum(case[flag] for case in cases) for flag in ("from_cache", "partial"))
    faster = sum(timing["seconds"] < timing["default_seconds"] for timing in timings)
    parts = [
        f"choosing kernels took {tuning['seconds']:.1f} s for {len(cases)} cases "
        f"({cached} cached, {partial} unfinished)",
        f"of {len(timings)} sizes, {faster} beat their default kernel and "
        f"{sum(timing['rounds_inputs'] for timing in timings)} multiply in FP8",
    ]
    return "; ".join(parts + [f"PASSED OVER {path}: {reason:.120}" for path, reason in tuning["passed_over"].items()])


def rated_bandwidth(tuning: Tuning | None) -> float | None:
    """The card's memory clock times its bus width, in bytes a second. No kernel reaches it."""
    return next((card["bytes_per_s"] for card in tuning["cards"]), None) if tuning else None
