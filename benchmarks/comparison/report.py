"""The tables and the plot of docs/performance.md."""

import re
import statistics
from pathlib import Path
from typing import Any

Rates = dict[str, dict[str, list[float]]]
"""Tokens a second in each round, by engine and then by workload."""

PEERS = {"Phalanx, int8": "llama.cpp, Q8_0", "Phalanx, int4": "llama.cpp, Q4_0"}
BASELINE = "llama.cpp, F16"
_ORDER = (BASELINE, "Phalanx", "Phalanx, 2 shards", "transformers", "The machine's limit")
_COMPARISONS = [
    ("1 request", "Phalanx", "1 request", None),
    ("16 requests", "Phalanx", "16 requests", None),
    ("Prefill", "Phalanx", "Prefill of 1,024", None),
    ("int8, 1 request", "Phalanx, int8", "1 request", None),
    ("int4, 1 request", "Phalanx, int4", "1 request", None),
    ("2 shards over 1: 1 request", "Phalanx, 2 shards", "1 request", "Phalanx"),
    ("2 shards over 1: 16 requests", "Phalanx, 2 shards", "16 requests", "Phalanx"),
    ("2 shards over 1: prefill", "Phalanx, 2 shards", "Prefill of 1,024", "Phalanx"),
]
"""A title, and the arguments of `ratios`."""


def ratios(rates: Rates, name: str, work: str, peer: str | None = None) -> list[float]:
    """Each within a round, so that the machine's drift enters little."""
    theirs = rates[peer or PEERS.get(name, BASELINE)][work]
    return [a / b for a, b in zip(rates[name][work], theirs, strict=False)]


def ratio(rates: Rates, name: str, work: str) -> float:
    """Of the two medians, so that a reader can get it from the table."""
    return statistics.median(rates[name][work]) / statistics.median(rates[PEERS.get(name, BASELINE)][work])


def _spreads(by_model: dict[str, Rates]) -> list[str]:
    lines = [f"| Ratio in the worst and the best round | {' | '.join(by_model)} |", "|---" * (len(by_model) + 1) + "|"]
    for title, *which in _COMPARISONS:
        found = (ratios(rates, *which) for rates in by_model.values())
        lines.append(f"| {title} | {' | '.join(f'{min(each):.2f} to {max(each):.2f}' for each in found)} |")
    return [*lines, ""]


def tables(results: dict[str, Any]) -> str:
    lines = []
    for model, rates in results["rates"].items():
        works = list(rates[BASELINE])
        lines += [f"| {model} | {' | '.join(works)} |", "|---" * (len(works) + 1) + "|"]
        for name in sorted(rates, key=lambda name: _ORDER.index(name) if name in _ORDER else len(_ORDER)):
            cells = (_cell(rates, name, work) if rates[name].get(work) else "" for work in works)
            lines.append(f"| {name} | {' | '.join(cells)} |")
        lines.append("")
    cost, limits = results["overheads"], results["limits"]
    resident = f"{cost['early_mib']:.0f} MiB after 2,000 requests, {cost['late_mib']:.0f} after 10,000"
    launch = cost["launch_s"] / cost["import_torch_s"]
    return "\n".join(
        [
            *lines,
            *_spreads(results["rates"]),
            f"| {next(iter(results['rates']))}, 2 shards | |\n|---|---|",
            f"| First token after a repeated prefix of 1,024 | {cost['prefix_speedup']:.0f} times sooner |",
            f"| Launch to first token | {cost['launch_s']:.1f} s, {launch:.1f} times `import torch` |",
            f"| Idle, all processes | {cost['idle_cores']:.1%} of a core |",
            f"| Resident, all processes | {resident} |",
            "",
            f"The machine read {limits['gb_per_s']:.0f} GB/s, and did {limits['gflop_per_s']:.0f} GFLOP/s in float32.",
        ]
    )


def _cell(rates: Rates, name: str, work: str) -> str:
    rate = f"{statistics.median(rates[name][work]):.0f}"
    return rate if name.startswith("llama.cpp") else f"{rate} ({ratio(rates, name, work):.1f})"


def write_page(results: dict[str, Any], page: Path) -> None:
    """Replaces what is between the page's two markers, and the picture beside it."""
    from matplotlib.figure import Figure

    pattern = r"(?s)(<!-- compare -->\n).*(<!-- /compare -->)"
    page.write_text(re.sub(pattern, lambda found: f"{found[1]}\n{tables(results)}\n\n{found[2]}", page.read_text()))

    colours = {"Phalanx": "#1f5fbf", "Phalanx, 2 shards": "#86aee6", BASELINE: "#d9822b", "transformers": "#999999"}
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    (panels,) = figure.subplots(1, len(results["rates"]), sharey=True, squeeze=False)
    for axes, (model, rates) in zip(panels, results["rates"].items(), strict=True):
        works = list(rates[BASELINE])
        for place, (name, colour) in enumerate(colours.items()):
            places = [index + 0.2 * place - 0.3 for index in range(len(works))]
            bars = axes.bar(places, [ratio(rates, name, work) for work in works], 0.19, color=colour, label=name)
            axes.bar_label(bars, fmt="%.1f", fontsize=7)
        axes.set(title=model, xticks=range(len(works)), xticklabels=works)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Speed over llama.cpp's")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(page.with_suffix(".png"), dpi=110)
