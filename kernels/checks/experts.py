"""Trials of the ops of a mixture of experts."""

from dataclasses import replace
from functools import partial

import torch

from phalanx.kernels.checks.judge import Disagreement, Judge
from phalanx.kernels.checks.subject import ExpertSpecimens
from phalanx.kernels.experts import BiasedScoring, Routing, Scoring, sort_choices

_TOKENS = (1, 45)
"""With 45 tokens, an expert has more than one tile."""
_LEAST_GAP = 1e-5


def route(judge: Judge, count: int, choices: int, scoring: Scoring) -> None:
    logits = judge.random(max(_TOKENS), count)
    actual = judge.ops.route(judge.activation(logits), choices, scoring)
    _compare_routings(judge, actual, judge.reference.route(logits, choices, scoring))


def route_biased(judge: Judge, count: int, choices: int, groups: int, kept_groups: int) -> None:
    """Back ends round a sigmoid differently, so no two scores, and no two groups' scores, may be close."""
    uniform = partial(torch.rand, generator=judge.generator)
    bias = 0.4 * uniform(count) - 0.2
    wanted = 0.25 + (uniform(max(_TOKENS), count).argsort(1) + uniform(max(_TOKENS), count) / 2) / (2 * count)
    totals = wanted.unflatten(1, (groups, -1)).topk(min(2, count // groups)).values.sum(2)
    logits = (wanted - bias).logit()[(totals.sort().values.diff() > _LEAST_GAP).all(1)]
    for renormalises in (True, False):
        scoring = BiasedScoring(bias, groups, kept_groups, renormalises, 2.5)
        actual = judge.ops.route_biased(logits.to(judge.ops.device), choices, judge.moved(scoring))
        _compare_routings(judge, actual, judge.reference.route_biased(logits, choices, scoring))


def float_linear(judge: Judge, rows: int, columns: int) -> None:
    matrix = torch.randn(rows, columns, generator=judge.generator)
    for tokens in (*_TOKENS, 2):
        x = judge.random(tokens, columns)
        actual = judge.ops.float_linear(judge.activation(x), matrix.to(judge.ops.device))
        judge.compare(actual, x @ matrix.T, matrix.norm(dim=1), torch.float32)


def _compare_routings(judge: Judge, actual: Routing, expected: Routing) -> None:
    for name in ("experts", "order", "starts"):
        if not torch.equal(getattr(actual, name).cpu(), getattr(expected, name)):
            raise Disagreement("it chose other experts than the reference")
    judge.compare(actual.weights, expected.weights)


def scale_choices(judge: Judge, count: int, choices: int) -> None:
    expected, scales = judge.reference.route(judge.random(max(_TOKENS), count), choices, "chosen"), judge.random(count)
    actual = judge.moved(replace(expected, weights=expected.weights.clone()))
    judge.ops.scale_choices(actual, scales.to(judge.ops.device))
    judge.reference.scale_choices(expected, scales)
    _compare_routings(judge, actual, expected)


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
        x = judge.product_input(2 * tokens // share, first.columns)
        expected, scale = torch.empty(2, 2 * tokens, len(rows))
        for expert, specimen in specimens.by_id.items():
            own = chosen.flatten() == expert
            expected[own], scale[own] = specimen.product(x.repeat_interleave(share, 0)[own], ops.dtype)
        actual = ops.expert_linear(judge.activation(x), specimens.experts, judge.moved(routing))
        judge.compare(actual.index_select(1, rows.to(ops.device)), expected, scale)
    # Larger tiles need more tokens. Repeating the last batch costs the reference nothing.
    count = len(specimens.experts.weights)
    for load in ops.expert_loads:
        repeats = -(-load * count // len(x))
        routing = sort_choices(chosen.repeat(repeats, 1), torch.ones(repeats * tokens, 2), count)
        many = judge.activation(x).repeat(repeats, 1)
        last = ops.expert_linear(many, specimens.experts, judge.moved(routing))[-len(x) :]
        judge.compare(last.index_select(1, rows.to(ops.device)), expected, scale)
        if ops.deterministic and not torch.equal(last.nan_to_num(), actual.nan_to_num()):
            raise Disagreement("a token gets other bits in a larger batch")
