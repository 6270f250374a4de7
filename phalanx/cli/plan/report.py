"""A plan as text for people."""

import itertools
from collections.abc import Iterator

from phalanx.planning.plan import Plan

_COLUMNS = {
    "weight_bytes": "Weights",
    "tower_bytes": "of which tower",
    "rope_bytes": "RoPE tables",
    "drafter_cache_bytes": "Drafter's cache",
    "adapter_bytes": "Adapters",
    "step_bytes": "Step (estimate)",
    "cache_bytes": "Room for cache",
    "cache_bytes_per_token": "Cache a token",
    "cache_bytes_per_old_token": "past the window",
    "state_bytes_per_sequence": "State a sequence",
}


def describe_plan(plan: Plan) -> str:
    """The plan must have ranks."""
    code = "natively" if plan.native else "through transformers"
    where = _count(len(plan.ranks), "GPU" if plan.device == "cuda" else "CPU shard")
    where += f" of {_size(plan.gpu_memory_bytes)}" if plan.gpu_memory_bytes else ""
    verdict = {True: "It fits", False: "It does not fit", None: "This is the plan for"}[plan.fits]
    headline = f"{plan.model} ({plan.model_type}) runs {code}, in {plan.dtype}. {verdict} {where}."
    return "\n".join([headline, "", *_table(plan), "", *_findings(plan)])


def _table(plan: Plan) -> Iterator[str]:
    """Neighbours that look the same share a line."""
    shown = [name for name in _COLUMNS if any(getattr(rank, name) for rank in plan.ranks)]
    if 0 < plan.ranks[0].cache_bytes_per_old_token == plan.ranks[0].cache_bytes_per_token:
        shown.remove("cache_bytes_per_old_token")
    rows = [["Rank", *(_COLUMNS[name] for name in shown)]]
    for cells, alike in itertools.groupby(plan.ranks, lambda rank: [_size(getattr(rank, name)) for name in shown]):
        first, *others = alike
        rows.append([f"{first.rank}-{others[-1].rank}" if others else str(first.rank), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.rjust, row, widths)) for row in rows)


def _findings(plan: Plan) -> Iterator[str]:
    if plan.cache_tokens is not None:
        yield (
            f"The cache holds {plan.cache_tokens:,} tokens. A request may have {plan.max_model_len:,}, "
            f"and up to {plan.max_num_seqs:,} run at once."
        )
    elif plan.max_model_len:
        yield f"Each shard holds the whole encoder, and no cache. An input may have {plan.max_model_len:,} tokens."
    if (fewest := plan.min_shards) is not None:
        full = plan.min_shards_for_full_context
        context = "" if full == fewest else f", and {full} for its full context" if full else ", with a shorter context"
        shrink = f" It could shrink to {fewest} (--min-shards)." if plan.fits and fewest < len(plan.ranks) else ""
        yield f"It needs {_count(fewest, 'GPU')} of this size{context}.{shrink}"
    if not plan.gpu_memory_bytes:
        usual = f" It would need {_count(plan.min_shards_of_80g, 'GPU')} of 80G." if plan.min_shards_of_80g else ""
        yield f"No memory was checked; give --gpu-memory to see what fits on GPUs.{usual}"
    yield "Weights are held once: a worker and its replacement share them."
    if plan.fits and plan.gpu_memory_bytes:
        beside = all(rank.fits_two_sets for rank in plan.ranks)
        yield (
            "New weights fit beside the old." if beside else "An update of the weights waits for open requests to end."
        )
    if plan.device == "cuda" and plan.cache_tokens is not None:
        yield "A step's memory is an estimate. `serve` measures it as it loads, so its cache will differ a little."
    yield from (f"Warning: {warning}." for warning in plan.warnings)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:,.1f} {' KMG'[power]}iB" if power else f"{count} B"
