"""The chosen kernels, as /status gives them, and as `phalanx status` and `phalanx doctor` print them."""

from collections.abc import Iterator, Mapping
from typing import Any

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.group.choices import ChoiceTables


def describe(tables: ChoiceTables) -> dict[str, Any]:
    return {
        "enabled": tables.is_enabled,
        "seconds": round(tables.spent_s, 2),
        "cards": [describe_card(card, choices) for card, choices in tables.cards],
        "collectives": _describe_cases(pb.Card(), tables.collectives),
        "passed_over": tables.passed_over,
    }


def describe_card(card: pb.Card, choices: Mapping[str, pb.Choice]) -> dict[str, Any]:
    limits = {name: round(getattr(card, name)) or None for name in ("bytes_per_s", "flops_per_s", "fp8_flops_per_s")}
    return {"name": card.name, **limits, "cases": _describe_cases(card, choices)}


def _describe_cases(card: pb.Card, choices: Mapping[str, pb.Choice]) -> dict[str, Any]:
    return {
        case: {
            "from_cache": choice.is_from_cache,
            "partial": choice.is_partial,
            "ranges": [
                {
                    "largest": chosen.largest,
                    "candidate": chosen.candidate,
                    "timings": [_describe_timing(card, timing) for timing in chosen.timings],
                }
                for chosen in choice.ranges
            ],
        }
        for case, choice in sorted(choices.items())
    }


def _describe_timing(card: pb.Card, timing: pb.Timing) -> dict[str, Any]:
    def share(work: float, most_per_s: float) -> float | None:
        return round(work / timing.seconds / most_per_s, 3) if work and timing.seconds and most_per_s else None

    return {
        "size": timing.size,
        "seconds": round(timing.seconds, 8),
        "default_seconds": round(timing.default_seconds, 8),
        "rounds_inputs": timing.is_fp8,
        "bandwidth_share": share(timing.moved_bytes, card.bytes_per_s),
        "peak_share": share(timing.flops, card.fp8_flops_per_s if timing.is_fp8 else card.flops_per_s),
    }


def render(tuning: Mapping[str, Any]) -> list[str]:
    """From the result of `describe`."""
    lines = [line for card in tuning["cards"] for line in render_card(card)]
    if tuning["collectives"]:
        lines += ["Collectives", *_render_cases(tuning["collectives"])]
    return lines + [f"The kernel {path} is passed over: {reason}" for path, reason in tuning["passed_over"].items()]


def render_card(card: Mapping[str, Any]) -> list[str]:
    units = ("bytes_per_s", 1e9, "GB/s"), ("flops_per_s", 1e12, "TFLOP/s"), ("fp8_flops_per_s", 1e12, "FP8 TFLOP/s")
    limits = "".join(
        f", {card[key] / unit:,.{_decimals(card[key] / unit)}f} {name}" for key, unit, name in units if card[key]
    )
    return [f"Kernels for {card['name']}{limits}", *_render_cases(card["cases"])]


def _decimals(value: float) -> int:
    return 0 if value >= 100 else 2


def _render_cases(cases: Mapping[str, Any]) -> Iterator[str]:
    for case, choice in cases.items():
        yield f"  {case}{' (time ran out)' * choice['partial']}"
        for chosen in choice["ranges"]:
            timings = chosen["timings"]
            # A range's two ends show both of its limits: memory at the lower, and arithmetic at the upper.
            found = "; ".join(map(_render_timing, timings[:1] + timings[1:][-1:])) or "not timed"
            yield f"    up to {chosen['largest']:<6}{chosen['candidate']:<22} {found}"


def _render_timing(timing: Mapping[str, Any]) -> str:
    text = f"{timing['size']} in {timing['seconds'] * 1e6:,.1f} us"
    share, limit = max((timing["bandwidth_share"] or 0, "bandwidth"), (timing["peak_share"] or 0, "peak"))
    if share:
        text += f", {share:.0%} of {limit}"
    if 0 < timing["seconds"] < timing["default_seconds"]:
        text += f", {timing['default_seconds'] / timing['seconds']:.2f}x the default"
    return text
