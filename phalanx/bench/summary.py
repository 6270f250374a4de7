"""The rates and latencies that every speed benchmark reports."""

import itertools
from collections.abc import Sequence
from typing import Any

from phalanx.bench.callers import Trace
from phalanx.bench.results import percentiles


def span_s(traces: Sequence[Trace]) -> float:
    """From the first request to the last text of one that succeeded."""
    return max(trace.chunks_at[-1] for trace in traces if not trace.error) - min(trace.sent_at for trace in traces)


def summarise(done: Sequence[Trace], duration_s: float) -> dict[str, Any]:
    prompt_tokens, output_tokens = sum(t.prompt_tokens for t in done), sum(t.output_tokens for t in done)
    return {
        "requests": len(done),
        "output_tokens": output_tokens,
        "requests_per_s": len(done) / duration_s,
        "output_tokens_per_s": output_tokens / duration_s,
        "total_tokens_per_s": (prompt_tokens + output_tokens) / duration_s,
        "request_latency_s": percentiles([trace.chunks_at[-1] - trace.sent_at for trace in done]),
        "time_to_first_token_s": percentiles([trace.chunks_at[0] - trace.sent_at for trace in done]),
        "inter_token_latency_s": percentiles([b - a for t in done for a, b in itertools.pairwise(t.chunks_at)]),
    }
