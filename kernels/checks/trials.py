"""A trial for each path that a model takes. A new op needs one here."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from phalanx.kernels.checks import encoder, experts, latent, low_rank, recurrent
from phalanx.kernels.checks.attention import AttentionTrials
from phalanx.kernels.checks.judge import Disagreement, Judge
from phalanx.kernels.checks.subject import Specimen, Subject
from phalanx.kernels.ops import Fusion, SamplingTensors, Weight, WideNorm
from phalanx.kernels.tuned import TunedOps

_TOKENS = 5
_FIRST_ID = 7


Trials = Iterator[tuple[str, Callable[[], None]]]


def trials(ops: TunedOps, subject: Subject) -> Trials:
    """Each path, with a call that raises if it is wrong. Run them in turn, and add one that fails to `ops.avoided`.

    A trial uses no path that comes after it, so one fault is never blamed on two.
    """
    before = frozenset(ops.avoided)

    def has_failed(path: str) -> bool:
        return path in ops.avoided - before

    return ((path, trial) for path, trial in _trials(Judge(ops), subject, has_failed) if not has_failed(path))


def _trials(judge: Judge, subject: Subject, has_failed: Callable[[str], bool]) -> Trials:
    ops, paths = judge.ops, judge.ops.attention_paths
    for table in subject.specimens.tables:
        yield "embed", partial(_embed, judge, table)
    for specimen in subject.specimens.matrices.values():
        for path, counts in ops.product_paths(specimen.weight).items():
            yield path, partial(_linear, judge, specimen, counts)
    for shape in subject.low_ranks:
        yield "add_low_rank", partial(low_rank.product, judge, shape)
    for count, choices, scoring in subject.routers:
        yield "route", partial(experts.route, judge, count, choices, scoring)
        yield "mix_experts", partial(experts.mix, judge, count, choices, subject.hidden_size)
    for count, choices, groups, kept_groups in subject.biased_routers:
        yield "float_linear", partial(experts.float_linear, judge, count, subject.hidden_size)
        yield "route_biased", partial(experts.route_biased, judge, count, choices, groups, kept_groups)
        yield "mix_experts", partial(experts.mix, judge, count, choices, subject.hidden_size)
    if subject.scales_choices:
        for sizes in {router[:2] for router in subject.routers} | {router[:2] for router in subject.biased_routers}:
            yield "scale_choices", partial(experts.scale_choices, judge, *sizes)
    # The safe path of experts is `linear`, so a weight's layout follows from that.
    if not (has_failed("linear") or has_failed("quantized_linear")):
        for specimens in subject.specimens.experts.values():
            yield "expert_linear", partial(experts.product, judge, specimens)
    yield "scale", partial(_scale, judge, subject.hidden_size)
    yield "add", partial(_add, judge, subject.hidden_size)
    # The trial of replays needs add_norm, whichever norm the model has.
    yield "add_norm", partial(_norm, judge, "add_norm", subject.hidden_size, subject)
    if subject.layer_norm:
        yield "add_layer_norm", partial(_norm, judge, "add_layer_norm", subject.hidden_size, subject)
    for width in subject.up_widths:
        yield subject.activation[0], partial(_activation, judge, *subject.activation, width)
    yield "take_rows", partial(_take_rows, judge, subject.hidden_size)
    if subject.pools:
        yield "pool_rows", partial(encoder.pool_rows, judge, subject.hidden_size)
        yield "float_linear", partial(experts.float_linear, judge, 3, subject.hidden_size)
    if subject.encoder_heads:
        yield "encoder_attention", partial(encoder.attention, judge, subject.encoder_heads, subject.hidden_size)
        yield "replay", partial(_replay, judge, subject)
        # An encoder samples nothing, and is not fused.
        return
    for width in subject.gated_widths:
        yield "sigmoid_gate", partial(_sigmoid_gate, judge, width)
    for widths in subject.joins:
        yield "join_columns", partial(_join_columns, judge, *widths)
    for rotation in subject.rotations:
        yield "rotate", partial(latent.rotate, judge, *rotation)
    yield from _recurrent_trials(judge, subject)
    yield from _latent_trials(judge, subject)
    for heads, kv_heads, size in subject.heads:
        if subject.head_norms:
            yield "norm_heads", partial(_norm_heads, judge, heads + kv_heads, size, kv_heads * size, subject)
        if subject.wide_norms:
            yield "head_squares", partial(_head_squares, judge, heads + kv_heads, size)
            yield "norm_across", partial(_norm_across, judge, heads, kv_heads, size, subject)
        cases = AttentionTrials(judge, heads, kv_heads, size, subject)
        yield paths["rope_store"], cases.store
        # Otherwise the cache is wrong, and attention has its turn when the model is loaded again.
        if not has_failed(paths["rope_store"]):
            yield paths["copy"], cases.copy
            yield from ((paths["decode"], partial(cases.decode, window)) for window in subject.windows)
            yield from ((paths["prefill"], partial(cases.prefill, window)) for window in subject.windows)
            if (fusion := ops.fusion) and fusion.is_aligned(size):
                yield "fusion", partial(cases.fused, fusion)
    # An output matrix is large, and is never fused.
    vocabularies = {table.weight.rows for table in subject.specimens.tables} - subject.up_widths
    for specimen in subject.specimens.matrices.values():
        weight = specimen.weight
        if (fusion := ops.fusion) and fusion.takes(weight) and weight.rows not in vocabularies:
            yield "fusion", partial(_fusion, judge, fusion, weight, subject)
        for shape in subject.low_ranks:
            fits = (shape.columns, sum(shape.parts)) == (weight.columns, weight.rows)
            if fits and (fusion := ops.fusion) and fusion.takes(weight):
                yield "fusion", partial(low_rank.fused, judge, fusion, weight, shape, subject)
    yield "sample", partial(_sample, judge, subject.vocab_size)
    yield "replay", partial(_replay, judge, subject)
    yield "sample", partial(_bound_sample, judge, subject.vocab_size)


def _recurrent_trials(judge: Judge, subject: Subject) -> Trials:
    for taps, heads in subject.delta_rules:
        yield "join_columns", partial(_join_columns, judge, heads.channels, 2 * heads.count)
        yield "convolve", partial(recurrent.convolve, judge, taps, heads.channels)
        yield "delta_rule", partial(recurrent.delta_rule, judge, heads, subject.norm_eps)
    for taps, heads in subject.scans:
        yield "convolve", partial(recurrent.convolve, judge, taps, heads.channels)
        yield "selective_scan", partial(recurrent.selective_scan, judge, heads)
        yield "head_squares", partial(_head_squares, judge, heads.count, heads.value_size)
        yield "norm_groups", partial(recurrent.norm_groups, judge, heads, subject.norm_eps)
    for taps, channels in subject.short_convolutions:
        yield "gated_convolve", partial(recurrent.gated_convolve, judge, taps, channels)


def _latent_trials(judge: Judge, subject: Subject) -> Trials:
    for shape in subject.latents:
        heads, plain, rope, size, values, is_sparse, query_rank = shape
        if query_rank:
            yield "norm_heads", partial(_norm_heads, judge, 1, query_rank, 0, subject)
        yield "norm_heads", partial(_norm_heads, judge, 1, size, rope, subject)
        yield "rotate", partial(latent.rotate, judge, heads, plain + rope, rope)
        yield "rotate", partial(latent.rotate, judge, 1, size + rope, rope)
        yield "head_linear", partial(latent.head_linear, judge, heads, size, plain, rope)
        yield "head_linear", partial(latent.head_linear, judge, heads, values, size, 0)
        yield "store_vectors", partial(latent.store_vectors, judge, size + rope)
        yield "latent_attention", partial(latent.attention, judge, shape)
        for count in {indexer.top_k for indexer in subject.indexers if is_sparse}:
            yield "latent_attention", partial(latent.attention, judge, shape, count)
    for indexer in subject.indexers:
        yield "add_layer_norm", partial(_norm, judge, "add_layer_norm", indexer.head_size, subject)
        for heads in (indexer.heads, 1):
            yield "rotate", partial(latent.rotate, judge, heads, indexer.head_size, indexer.rope_size)
        yield "store_vectors", partial(latent.store_vectors, judge, indexer.head_size)
        yield "select_slots", partial(latent.select_slots, judge, indexer)


def _embed(judge: Judge, table: Specimen) -> None:
    assert isinstance(table.values, torch.Tensor)
    picked, others = torch.linspace(0, len(table.rows) - 1, 100).long(), torch.tensor([-1, table.weight.rows])
    token_ids = (torch.cat([table.rows[picked], others]) + _FIRST_ID).to(judge.ops.device, torch.int32)
    rows = table.values[picked].to(judge.ops.dtype).float()
    expected = torch.cat([rows, torch.zeros(len(others), table.weight.columns)])
    judge.compare(judge.ops.embed(token_ids, table.weight, _FIRST_ID), expected)


def _linear(judge: Judge, specimen: Specimen, counts: Sequence[int]) -> None:
    ops, x = judge.ops, judge.product_input(max(counts), specimen.weight.columns)
    expected, scale = specimen.product(x, ops.dtype)
    for tokens in counts:
        actual = ops.linear(judge.activation(x[:tokens]), specimen.weight)
        try:
            judge.compare(actual.index_select(1, specimen.rows.to(ops.device)), expected[:tokens], scale)
        except Disagreement as error:
            shape = f"{specimen.weight.rows} x {specimen.weight.columns}"
            raise Disagreement(f"{error}, with a {shape} matrix and a batch of {tokens}") from None


def _add(judge: Judge, width: int) -> None:
    x, before = judge.random(_TOKENS, width), judge.random(_TOKENS, width)
    judge.ops.add(judge.activation(x), total := judge.activation(before))
    judge.compare(total, before + x)


def _norm(judge: Judge, op: str, width: int, subject: Subject) -> None:
    ops, vectors = judge.ops, [judge.random(width) for _ in range(2 if op == "add_layer_norm" else 1)]
    for x in (judge.random(_TOKENS, width), None):
        # Off centre, or a layer norm would look like an RMS norm.
        expected_sum = (judge.random(_TOKENS, width) + 1).to(ops.dtype).float()
        term, residual = None if x is None else judge.activation(x), judge.activation(expected_sum)
        actual = getattr(ops, op)(term, residual, *map(ops.vector, vectors), subject.norm_eps)
        judge.compare(actual, getattr(judge.reference, op)(x, expected_sum, *vectors, subject.norm_eps))
        judge.compare(residual, expected_sum)


def _activation(judge: Judge, op: str, settings: Sequence[float], width: int) -> None:
    x = (8 if settings else 2) * judge.random(_TOKENS, width)
    judge.compare(getattr(judge.ops, op)(judge.activation(x), *settings), getattr(judge.reference, op)(x, *settings))


def _fusion(judge: Judge, fusion: Fusion, weight: Weight, subject: Subject) -> None:
    """Against the separate ops, which have passed their own trials."""
    ops, op, width = judge.ops, subject.activation[0], weight.rows // 2
    for tokens in (1, 3 * _TOKENS):
        norm = judge.activation(judge.random(tokens, weight.columns)), ops.vector(judge.random(weight.columns))
        x = fusion.add_norm(None, *norm, subject.norm_eps)
        product = ops.linear(ops.add_norm(None, *norm, subject.norm_eps), weight)
        judge.compare(fusion.linear(x, weight), product)
        if weight.rows in subject.up_widths and fusion.has_gate(op) and fusion.is_aligned(width):
            fusion.gate(x, weight, op, out := fusion.operand(fusion.empty(tokens, fusion.operand_words(width)), width))
            judge.compare(out, getattr(ops, op)(product), dtype=out.dtype)


def _scale(judge: Judge, width: int) -> None:
    for cap in (0, 2):
        actual = judge.activation(expected := judge.random(_TOKENS, width))
        judge.ops.scale(actual, 1.5, cap)
        judge.reference.scale(expected, 1.5, cap)
        judge.compare(actual, expected)


def _head_squares(judge: Judge, heads: int, size: int) -> None:
    x, sources = judge.random(_TOKENS, heads * size), torch.tensor([-1, *range(heads), -1], dtype=torch.int32)
    actual = judge.ops.head_squares(judge.activation(x), sources.to(judge.ops.device), size)
    judge.compare(actual, judge.reference.head_squares(x, sources, size))


def _norm_across(judge: Judge, heads: int, kv_heads: int, size: int, subject: Subject) -> None:
    ops = judge.ops
    expected, weights = judge.random(_TOKENS, (heads + 2 * kv_heads) * size), judge.random((heads + kv_heads) * size)
    actual, squares = judge.activation(expected), size * judge.random(_TOKENS, heads + kv_heads + 3).exp()
    rest = heads, heads + 2, size, subject.norm_eps
    ops.norm_across(actual, WideNorm(ops.vector(weights), *rest), squares.to(ops.device))
    judge.reference.norm_across(expected, WideNorm(weights, *rest), squares)
    judge.compare(actual, expected)


def _take_rows(judge: Judge, width: int) -> None:
    x, rows = judge.random(_TOKENS, width), torch.tensor([4, 0, 2], dtype=torch.int32)
    judge.compare(judge.ops.take_rows(judge.activation(x), rows.to(judge.ops.device)), x[rows])


def _join_columns(judge: Judge, *widths: int) -> None:
    parts = [judge.random(_TOKENS, width) for width in widths]
    judge.compare(judge.ops.join_columns(*map(judge.activation, parts)), torch.cat(parts, 1))


def _sigmoid_gate(judge: Judge, width: int) -> None:
    expected, gate = judge.random(_TOKENS, width), 2 * judge.random(_TOKENS, width)
    judge.ops.sigmoid_gate(actual := judge.activation(expected), judge.activation(gate))
    judge.reference.sigmoid_gate(expected, gate)
    judge.compare(actual, expected)


def _norm_heads(judge: Judge, heads: int, size: int, other_columns: int, subject: Subject) -> None:
    expected, weights = judge.random(_TOKENS, heads * size + other_columns), judge.random(heads * size)
    actual = judge.activation(expected)
    judge.ops.norm_heads(actual, judge.ops.vector(weights), size, subject.norm_eps)
    judge.reference.norm_heads(expected, weights, size, subject.norm_eps)
    judge.compare(actual, expected)


def _sampling() -> SamplingTensors:
    """Greedy, plain, and each filter."""
    return SamplingTensors(
        temperatures=torch.tensor([0, 1, 0.7, 1, 1.5]),
        top_ks=torch.tensor([0, 0, 20, 0, 0], dtype=torch.int32),
        top_ps=torch.tensor([1, 1, 1, 0.3, 1]),
        min_ps=torch.tensor([0, 0, 0, 0, 0.2]),
        seeds=torch.tensor([0, 1, -2, 3, 2**40]),
        positions=torch.tensor([0, 1, 20, 300, 40_000], dtype=torch.int32),
    )


def _sample(judge: Judge, vocab_size: int) -> None:
    logits = torch.randn(len((sampling := _sampling()).seeds), vocab_size, generator=judge.generator)
    actual = judge.ops.sample(logits.to(judge.ops.device), judge.moved(sampling)).tolist()
    if actual != (expected := judge.reference.sample(logits, sampling).tolist()):
        raise Disagreement(f"it drew the tokens {actual}, and the reference {expected}")


def _bound_sample(judge: Judge, vocab_size: int) -> None:
    """Against `sample`, with logits that have changed since the call was prepared."""
    ops, sampling = judge.ops, judge.moved(_sampling())
    logits = torch.zeros(len(sampling.seeds), vocab_size, device=ops.device)
    if bound := ops.bind_sample(logits, sampling, largest := torch.zeros(len(logits))):
        logits.copy_(torch.randn(logits.shape, generator=judge.generator))
        if not (torch.equal(bound(), ops.sample(logits, sampling)) and torch.equal(largest, logits.amax(1).cpu())):
            raise Disagreement("a prepared call gave other tokens, or other largest logits")


def _replay(judge: Judge, subject: Subject) -> None:
    """Recorded calls must follow inputs that have changed since."""
    ops, width = judge.ops, subject.hidden_size
    x, gain = judge.activation(judge.random(_TOKENS, width)), ops.vector(judge.random(width))

    def forward() -> torch.Tensor:
        first, second = (ops.add_norm(None, x, gain, subject.norm_eps) for _ in range(2))
        return ops.add_norm(first, second, gain, subject.norm_eps)

    if replay := ops.capture(forward):
        x.copy_(judge.random(_TOKENS, width))
        judge.compare(replay().clone(), forward().cpu().float())
