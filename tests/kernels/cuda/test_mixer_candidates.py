"""Each candidate of each mixer, against the reference and against the default; and how long contexts are split.

The emulator acts as sm_90, which has the most candidates. A GPU offers its own.
"""

import itertools
import os

import pytest
import torch

from phalanx.kernels.ops import Softening
from phalanx.kernels.recurrent import StateHeads
from tests.kernels.cases import make_layout
from tests.kernels.cuda.compare import assert_matches, copy_to, random_cache, reference
from tests.kernels.cuda.mixers import SCANS, scan_inputs
from tests.kernels.cuda.test_latent import Step, small_integers

pytestmark = pytest.mark.gpu
IS_EMULATED = "PHALANX_TEST_EMULATOR" in os.environ
ARCHITECTURE = 90 if IS_EMULATED else 0
large = pytest.mark.large
# float32 is the sharper test of bits, because rounding to 16 bits hides most changes of order.
EXACT_DTYPES = [torch.float32, pytest.param(torch.float16, marks=large)]


def each_candidate(ops, call):
    """What `call` returns with each candidate of the last case that it asks for."""
    results = [call()]
    for candidate in ops.menus.offers[ops.menus.last_asked[0]][1:]:
        assert candidate.invariant or not ops.deterministic
        with ops.menus.forcing(candidate):
            results.append(call())
    assert len(results) > 1
    return results


@pytest.fixture
def splits(monkeypatch):
    """After a call, `splits[-1][token]` is how many parts each of the token's heads had."""
    from phalanx.kernels.cuda.attention.splits import Parts

    found, merge = [], Parts.merge

    def record(parts, *arguments):
        found.append(parts.directory[:, 1].tolist())
        merge(parts, *arguments)

    monkeypatch.setattr(Parts, "merge", record)
    return found


def paged_step(ops, spans, heads=2, kv_heads=1, head_size=16, window=0, empty=0):
    """A call that checks attention against the reference. `empty` pads it with sequences and rows, as a graph does."""
    tables, cache = random_cache(ops.dtype, spans, kv_heads, head_size, window)
    tokens, sinks = sum(stop - start for start, stop in spans), torch.randn(heads).to(ops.dtype)
    qkv = torch.randn(tokens + bool(empty), (heads + 2 * kv_heads) * head_size).to(ops.dtype)
    qkv[tokens:] = torch.nan
    layout = make_layout([*spans, *[(0, 0)] * empty], [*tables, *[[]] * empty])
    copies, softening = [copy_to(ops.device, part) for part in (qkv, cache, layout)], Softening(4, sinks)
    cache.keys.nan_to_num_(), cache.values.nan_to_num_()
    expected = reference(ops.dtype).attention(qkv[:tokens], cache, make_layout(spans, tables), 0.3, window, softening)

    def call():
        actual = ops.attention(*copies, 0.3, window, copy_to(ops.device, softening))[:tokens]
        assert_matches(actual, expected)
        return actual

    return call


@large
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("spans", [[(599, 600), (4, 5)], [(510, 515), (0, 40), (599, 600)]], ids=["decode", "prefill"])
def test_paged_attention(make_ops, spans, deterministic):
    ops = make_ops(torch.float16, deterministic, architecture=ARCHITECTURE)
    first, *others = each_candidate(ops, paged_step(ops, spans, 6, 2, 128, window=550))
    assert not deterministic or all(torch.equal(first, other) for other in others)


def test_draft_tokens_split_a_long_context_in_a_padded_mixed_step(make_ops, splits):
    paged_step(make_ops(torch.float16), [(0, 5), (510, 514), (3, 4)], empty=2)()
    assert splits[-1][:10] == [0] * 5 + [5] * 4 + [0]


@large
def test_a_chunk_is_split_behind_more_sequences_than_a_program_reads_at_once(make_ops, splits):
    paged_step(make_ops(torch.float16), [(599, 600), *[(0, 0)] * 300, (1000, 1070)], window=900)()
    assert splits[-1] == [2] + [3] * 70


@large
def test_contexts_whose_parts_do_not_fit_are_not_split(make_ops, splits, monkeypatch):
    monkeypatch.setattr("phalanx.kernels.cuda.attention.splits.MAX_PARTS_BYTES", 5 * 16 * 4)
    paged_step(make_ops(torch.float16), [(299, 300), (199, 200), (199, 200)])()
    assert splits[-1] == [0, 2, 0]


@pytest.mark.parametrize("dtype", EXACT_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("head_size", "window"), [(16, 100), pytest.param(80, 0, marks=large), pytest.param(16, 515, marks=large)]
)
def test_deterministic_bits_depend_on_no_split_chunk_or_head_count(
    make_ops, splits, monkeypatch, dtype, head_size, window
):
    """The chunk crosses the edge of a part, and with the longer window so do the tokens' oldest keys."""
    ops, (start, stop) = make_ops(dtype, deterministic=True), (1022, 1028)
    tables, cache = random_cache(dtype, [(start, stop)], 1, head_size, window)
    qkv, sinks = torch.randn(stop - start, 5, head_size).to(ops.device, dtype), torch.randn(3).to(ops.device, dtype)
    cache = copy_to(ops.device, cache)

    def attend(edges, first_head=0):
        layout = make_layout(list(itertools.pairwise(edges)), tables * (len(edges) - 1), ops.device)
        rows = qkv[edges[0] - start :, first_head:].flatten(1).contiguous()
        return ops.attention(rows, cache, layout, 0.3, window, Softening(0, sinks[first_head:].clone()))

    split = attend([start, stop])
    assert min(splits[-1]) > 1 and split.isfinite().all()
    assert torch.equal(attend([stop - 1, stop], first_head=2), split[-1:, -head_size:])
    assert min(splits[-1]) > 1
    monkeypatch.setattr("phalanx.kernels.cuda.attention.splits.MAX_PARTS_BYTES", 0)
    assert torch.equal(attend([start, start + 1, stop]), split)
    assert max(splits[-1]) == 0


@large
def test_a_deterministic_program_may_take_several_parts(make_ops, splits, monkeypatch):
    ops = make_ops(torch.float16, deterministic=True)
    ops._multiprocessors = 1
    call = paged_step(ops, [(2599, 2600)], heads=2, kv_heads=2)
    first, *others = each_candidate(ops, call)
    assert splits[-1] == [6]
    monkeypatch.setattr("phalanx.kernels.cuda.attention.splits.MAX_PARTS_BYTES", 0)
    assert all(torch.equal(first, other) for other in [*others, call()])


@large
@pytest.mark.parametrize("count", [0, 200], ids=["dense", "sparse"])
def test_latent_attention(make_ops, count):
    ops = make_ops(torch.float16, architecture=ARCHITECTURE)
    step = Step(ops, [(126, 131), (299, 300)], 24 if IS_EMULATED else 576, padding=1)
    each_candidate(ops, lambda: step.check_attention(5, 16 if IS_EMULATED else 512, count))


@pytest.mark.parametrize("dtype", EXACT_DTYPES, ids=str)
@pytest.mark.parametrize("count", [pytest.param(0, marks=large), 260], ids=["dense", "sparse"])
def test_deterministic_latent_bits_depend_on_no_split_chunk_or_head_count(make_ops, splits, monkeypatch, dtype, count):
    ops, stop = make_ops(dtype, deterministic=True), count or 513
    step, queries = Step(ops, [(stop - 2, stop)], 24), torch.randn(2, 3, 24).to(dtype)
    selected = torch.stack([step.slots.index_fill(0, torch.tensor(stop - 1), -1), step.slots]) if count else None
    expected = reference(dtype).latent_attention(queries.flatten(1), step.cache, step.layout, 16, 0.3, selected)
    cache = copy_to(ops.device, step.cache)

    def attend(tokens, heads):
        own, layout = (
            queries[-tokens:, -heads:].flatten(1),
            make_layout([(stop - tokens, stop)], step.tables, ops.device),
        )
        chosen = selected[-tokens:].to(ops.device) if count else None
        return ops.latent_attention(own.to(ops.device), cache, layout, 16, 0.3, chosen)

    assert_matches(split := attend(2, 3), expected)
    assert splits[-1] == [2, 2]
    monkeypatch.setattr("phalanx.kernels.cuda.attention.splits.MAX_PARTS_BYTES", 0)
    assert torch.equal(attend(1, 1), split[1:, -16:])
    assert splits[-1] == [0]


@large
def test_selection(make_ops):
    ops = make_ops(torch.float16, architecture=ARCHITECTURE)
    step = Step(ops, [(599, 601), (0, 3)], 128, small_integers, padding=1)
    each_candidate(ops, lambda: step.check_selection(64, 100))


@pytest.mark.parametrize("deterministic", [False, True])
def test_head_linear(make_ops, deterministic):
    ops, plain = make_ops(torch.float16, deterministic, architecture=ARCHITECTURE), reference(torch.float16)
    x, matrices = torch.randn(18, 2 * (136 + 40)).half(), torch.randn(2, 72, 136) / 16
    results = each_candidate(ops, lambda: ops.head_linear(x.to(ops.device), ops.pack_heads(matrices)))
    for result in results:
        assert_matches(result, plain.head_linear(x.float(), plain.pack_heads(matrices)).half())
        assert not deterministic or torch.equal(result, results[0])


@pytest.mark.parametrize("op", SCANS)
@pytest.mark.parametrize(
    "heads",
    [
        StateHeads(1, 0, 1, 20, 38),
        *(pytest.param(StateHeads(2, 1, 2, size, 64), marks=large) for size in (128, 256, 512)),
    ],
    ids=lambda heads: f"{heads.key_size}x{heads.value_size}",
)
def test_every_division_of_a_scan_gives_the_same_results_and_states(make_ops, op, heads):
    ops, inputs = make_ops(torch.float32, deterministic=True), scan_inputs(op, torch.float32, 19, 3, heads)
    step = [18, 1], [0, -1], {4: 1, 17: 0, 18: 2}
    first, *others = each_candidate(ops, lambda: inputs.run(ops, *step))
    for ours, theirs in zip(first, inputs.run(reference(torch.float32), *step), strict=True):
        assert_matches(ours, theirs)
    assert all(all(map(torch.equal, first, other)) for other in others)


def test_one_prompt_gets_narrow_tiles_of_a_scan_and_decodes_wide_ones(make_ops):
    ops, inputs = make_ops(torch.float32), scan_inputs("delta_rule", torch.float32, 2, 2, StateHeads(1, 0, 1, 8, 64))
    inputs.run(ops, [2], [0], {})
    inputs.run(ops, [1, 1], [0, 1], {})
    assert [offered[0].name for offered in ops.menus.offers.values()] == ["columns-1", "columns-4"]
