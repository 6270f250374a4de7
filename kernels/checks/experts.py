"""Trials of the ops of a mixture of experts."""

import torch

from phalanx.kernels.checks.judge import Disagreement, Judge
from phalanx.kernels.checks.subject import ExpertSpecimens
from phalanx.kernels.experts import Scoring, sort_choices

_TOKENS = (1, 45)
"""With 45 tokens, an expert has more than one tile."""


def route(judge: Judge, count: int, choices: int, scoring: Scoring) -> None:
    logits = judge.random(max(_TOKENS), count)
    actual = judge.ops.route(judge.activation(logits), choices, scoring)
    expected = judge.reference.route(logits, choices, scoring)
    for name in ("experts", "order", "starts"):
        if not torch.equal(getattr(actual, name).cpu(), getattr(expected, name)):
            raise Disagreement("it chose other experts than the reference")
    judge.compare(actual.weights, expected.weights)


def mix(judge: Judge, count: int, choices: int, width: int) -> None:
    routing, x = judge.reference.route(judge.random(5, count), choices, "chosen"), judge.random(5 * choices, width)
    judge.compare(
        judge.ops.mix_experts(judge.activation(x), judge.moved(routing)), judge.reference.mix_experts(x, routing)
    )


def product(judge: Judge, specimens: ExpertSpecimens) -> None:
    """Every token chooses two of the experts that have specimens, for one input and then for an input each."""
    ops, ids = judge.ops, torch.tensor(list(specimens.by_id), dtype=torch.int32)
    rows, first = next(iter(specimens.by_id.values())).rows, specimens.experts.weights[0]
    for tokens, share in zip(_TOKENS, (2, 1), strict=True):
        chosen = ids[torch.randint(len(ids), (tokens, 2), generator=judge.generator)]
        routing = sort_choices(chosen, torch.ones(tokens, 2), len(specimens.experts.weights))
        x = judge.random(2 * tokens // share, first.columns)
        expected, scale = torch.empty(2, 2 * tokens, len(rows))
        for expert, specimen in specimens.by_id.items():
            own = chosen.flatten() == expert
            expected[own], scale[own] = specimen.product(x.repeat_interleave(share, 0)[own], ops.dtype)
        actual = ops.expert_linear(judge.activation(x), specimens.experts, judge.moved(routing))
        judge.compare(actual.index_select(1, rows.to(ops.device)), expected, scale)
