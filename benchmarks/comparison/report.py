"""The tables and the plot of docs/performance.md."""

import re
import statistics
from pathlib import Path
from typing import Any

from benchmarks.comparison.workloads import CHAT, CHAT_SAMPLED, COPY, DICE, ONE, PREFILL, PROSE, PROSE_SIXTEEN, SIXTEEN

Rates = dict[str, dict[str, list[float]]]
"""Tokens a second in each round, by engine and then by workload."""

PEERS = ("llama.cpp, F16", "llama.cpp, BF16", "OpenVINO GenAI")
GUESSING, LLAMA_GUESSING = "Phalanx, speculating", "llama.cpp, speculating"
DRAFTING = ("Phalanx, with a drafter", "Phalanx, with a useless drafter")
LLAMA_DRAFTING = ("llama.cpp, with a drafter", "llama.cpp, with 3 tokens from a drafter")
FOREIGN = "Phalanx, `--model-impl transformers`"
TWO_SHARDS = "Phalanx, 2 shards"
USUAL = "Phalanx, in turns with its variants"
BESIDE_LLAMA = "Phalanx, in turns with llama.cpp"
"""For a model whose peers do not fit in memory together."""
LIMIT = "The machine's limit, for 16 bits a weight"
_COLUMNS = (ONE, SIXTEEN, PREFILL, COPY, CHAT, CHAT_SAMPLED)
_ORDER = (*PEERS, "transformers", "Phalanx", BESIDE_LLAMA, FOREIGN, LIMIT, USUAL, TWO_SHARDS, LLAMA_GUESSING, GUESSING)
_COMPARISONS = [
    *((f"{work}, over the best peer", "Phalanx", work, PEERS) for work in (ONE, SIXTEEN, PREFILL)),
    *((f"{work}, int8 over Q8_0", "Phalanx, int8", work, ["llama.cpp, Q8_0"]) for work in (ONE, PREFILL)),
    *((f"{work}, int4 over Q4_0", "Phalanx, int4", work, ["llama.cpp, Q4_0"]) for work in (ONE, PREFILL)),
    (f"{COPY}, speculating, over the best peer", GUESSING, COPY, PEERS),
    (f"{COPY}, both speculating, over llama.cpp", GUESSING, COPY, [LLAMA_GUESSING]),
    (f"{COPY}, speculating over not", GUESSING, COPY, ["Phalanx"]),
    *((f"{work}, speculating over not", GUESSING, work, [USUAL]) for work in (PROSE, DICE, PROSE_SIXTEEN)),
    *(
        (f"{work}, {title}", name, work, peers)
        for work in (CHAT, CHAT_SAMPLED)
        for title, name, peers in (
            ("with a drafter over without", DRAFTING[0], ["Phalanx"]),
            ("with a useless drafter over without", DRAFTING[1], ["Phalanx"]),
            ("both with the drafter, over llama.cpp", DRAFTING[0], LLAMA_DRAFTING),
        )
    ),
    *((f"{work}, 2 shards over 1", TWO_SHARDS, work, [USUAL]) for work in (ONE, SIXTEEN, PREFILL)),
]
"""A title, an engine, a workload, and the engines whose best it is compared with."""


def _median(rates: Rates, name: str, work: str) -> float:
    found = rates.get(name, {}).get(work)
    return statistics.median(found) if found else 0


def _ratio(rates: Rates, name: str, work: str, peers: Any) -> str:
    """The median of the rounds' ratios. A ratio of medians would compare turns that were minutes apart."""

    def ratios(peer: str) -> list[float]:
        is_apart = name == "Phalanx" and peer in PEERS[:2] and work in rates.get(BESIDE_LLAMA, {})
        ours, theirs = (rates.get(each, {}).get(work, []) for each in (BESIDE_LLAMA if is_apart else name, peer))
        return [mine / other for mine, other in zip(ours, theirs, strict=False)]

    if not (rounds := min(filter(None, map(ratios, peers)), key=statistics.median, default=[])):
        return ""
    spread = f"{min(rounds):.2f} to {max(rounds):.2f} in {len(rounds)}" if len(rounds) > 1 else "1 round"
    return f"{statistics.median(rounds):.2f} ({spread})"


def _table(heading: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (heading, *rows) if row is heading or any(row[1:])]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def tables(results: dict[str, Any]) -> str:
    by_model, limits = results["rates"], results["limits"]
    ratios = [[title, *(_ratio(rates, *which) for rates in by_model.values())] for title, *which in _COMPARISONS]
    parts = [_table(["Ratio (worst to best of so many rounds)", *by_model], ratios)]
    for model, rates in by_model.items():
        names = sorted(rates, key=lambda name: _ORDER.index(name) if name in _ORDER else len(_ORDER))
        works = [work for work in _COLUMNS if any(work in by_work for by_work in rates.values())]
        rows = [[name, *(f"{r:,.0f}" if (r := _median(rates, name, w)) else "" for w in works)] for name in names]
        parts.append(_table([f"{model}, tokens a second", *works], rows))
    if cost := results.get("overheads"):
        resident = f"{cost['early_mib']:.0f} MiB after 2,000 requests, {cost['late_mib']:.0f} after 10,000"
        launch = f"{cost['launch_s']:.1f} s, {cost['launch_s'] / cost['import_torch_s']:.1f} times `import torch`"
        rows = [
            ["First token after a repeated prefix of 1,024", f"{cost['prefix_speedup']:.0f} times sooner"],
            ["Launch to first token", launch],
            ["Idle, all processes", f"{cost['idle_cores']:.1%} of a core"],
            ["Resident, all processes", resident],
        ]
        parts.append(_table([f"{next(iter(by_model))}, 2 shards and a standby", ""], rows))
    speeds = f"read {limits['gb_per_s']:.0f} GB/s, and did {limits['gflop_per_s']:,.0f} GFLOP/s"
    return "\n\n".join([*parts, f"The machine {speeds} in its fastest arithmetic for 16-bit weights."])


def write_page(results: dict[str, Any], page: Path) -> None:
    """Replaces what is between the page's two markers, and the picture beside it."""
    from matplotlib.figure import Figure

    pattern = r"(?s)(<!-- compare -->\n).*(<!-- /compare -->)"
    page.write_text(re.sub(pattern, lambda found: f"{found[1]}\n{tables(results)}\n\n{found[2]}", page.read_text()))

    bars = {"Phalanx": (["Phalanx"], "#1f5fbf"), "llama.cpp": (PEERS[:2], "#d9822b"), PEERS[2]: (PEERS[2:], "#999999")}
    works = _COLUMNS[:3]
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    (panels,) = figure.subplots(1, len(results["rates"]), sharey=True, squeeze=False)
    for axes, (model, rates) in zip(panels, results["rates"].items(), strict=True):
        best = [max(_median(rates, peer, work) for peer in PEERS) for work in works]
        for place, (label, (names, colour)) in enumerate(bars.items()):
            heights = [max(_median(rates, n, work) for n in names) / top for work, top in zip(works, best, strict=True)]
            places = [index + 0.27 * (place - 1) for index in range(len(works))]
            axes.bar_label(
                axes.bar(places, heights, 0.25, color=colour, label=label),
                fmt=lambda h: f"{h:.2f}" * bool(h),
                fontsize=7,
            )
        axes.set(title=model, xticks=range(len(works)))
        axes.set_xticklabels(works, fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Speed over the best peer's")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(page.with_suffix(".png"), dpi=110)
