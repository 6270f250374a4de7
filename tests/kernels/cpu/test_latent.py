import itertools

import pytest
import torch
from torch.testing import assert_close

from phalanx.kernels.cpu import latent
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.latent import VectorCache
from phalanx.kernels.reference import to_cache
from phalanx.protos import BLOCK_SIZE
from tests.kernels.cases import make_layout, random_tables, rope_table


def filled_cache(ops, sequences):
    """Stores each sequence's vectors among slots of NaN, and returns the cache and the block tables."""
    tables, num_blocks = random_tables(map(len, sequences))
    vectors = torch.full((num_blocks * BLOCK_SIZE, sequences[0].shape[1]), torch.nan).to(ops.cache_dtype)
    cache = VectorCache(vectors, 1 if ops.cache_dtype == ops.dtype else 0.25)
    ops.store_vectors(torch.cat(sequences), cache, make_layout([(0, len(each)) for each in sequences], tables).slots)
    return cache, tables


def integers(*shape):
    return torch.randint(-2, 3, shape).float()


@pytest.mark.parametrize(("heads", "head_size", "rotated"), [(1, 576, 64), (3, 11, 6), (2, 40, 40)])
def test_rotate_has_the_bits_of_the_reference(float_ops, reference, heads, head_size, rotated):
    x, positions = torch.randn(7, heads * head_size), torch.randint(50, (7,)).int()
    expected = x.clone()
    float_ops.rotate(x, head_size, rope_table(50, rotated), positions)
    reference.rotate(expected, head_size, rope_table(50, rotated), positions)
    assert torch.equal(x, expected)


@pytest.mark.parametrize(("rows", "columns", "copied"), [(130, 128, 64), (7, 5, 3), (16, 33, 0)])
def test_each_head_has_the_bits_of_its_own_linear(ops, rows, columns, copied):
    matrices = torch.randn(3, columns, rows).mT
    packed, x = ops.pack_heads(matrices), torch.randn(101, 3, columns + copied)
    products = [ops.linear(x[:, h, :columns].contiguous(), ops.pack(matrices[h])) for h in range(3)]
    expected = torch.cat([torch.stack(products, 1), x[..., columns:]], 2).flatten(1)
    for tokens in (0, 1, 2, 3, 101):
        assert torch.equal(ops.head_linear(x[:tokens].flatten(1), packed), expected[:tokens])


def test_vectors_are_rounded_as_the_reference_rounds_them(cached_ops):
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (codes[1:] + codes[:-1]) / 2
    edges = torch.tensor([449, 464, 465, 1e30, torch.inf, torch.nan, 1e-30])
    values = torch.cat([codes, ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1]), edges])
    for scale in (1, 0.37):
        x = torch.stack([values, -values]) * scale
        cache = VectorCache(torch.zeros(3, len(values), dtype=cached_ops.cache_dtype), scale)
        cached_ops.store_vectors(x, cache, torch.tensor([2, 0]).int())
        expected = to_cache(torch.stack([x[1], torch.zeros_like(values), x[0]]), cached_ops.cache_dtype, scale)
        assert_close(cache.vectors.float(), expected.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("heads", "size", "rope"), [(8, 512, 64), (1, 1, 0), (5, 21, 6), (67, 24, 8)])
def test_attention_matches_the_reference(cached_ops, reference, heads, size, rope):
    ops, width = cached_ops, size + rope
    cache, tables = filled_cache(ops, [torch.randn(length, width) for length in (290, 17, 70, 1)])
    layout = make_layout([(285, 290), (16, 17), (59, 70), (0, 1)], tables)
    queries = torch.randn(18, heads * width)
    selection = reference.select_slots(torch.randn(18, width), torch.ones(18, 1), cache, layout, 260, 290)
    rounds = (ops.instruction_set, ops.dtype) == ("avx512-bf16", torch.bfloat16)
    for selected in (None, selection):
        found = ops.latent_attention(queries, cache, layout, size, width**-0.5, selected)
        expected = reference.latent_attention(queries, cache, layout, size, width**-0.5, selected)
        assert_close(found, expected, **{"atol": 2**-5, "rtol": 0} if rounds else {})
        assert (found - expected).norm() <= 2**-7 * expected.norm()


@pytest.mark.parametrize(("dtype", "fp8_cache"), [(torch.bfloat16, False), (torch.float32, True)])
def test_a_head_has_the_same_bits_however_it_is_reached(new_ops, monkeypatch, dtype, fp8_cache):
    """Whole on one thread; in chunks beside a neighbour; with fewer heads; and with every position selected."""
    ops, length, heads, width = new_ops(dtype, 3, fp8_cache=fp8_cache), 1030, 5, 14
    cache, tables = filled_cache(ops, [3 * torch.randn(length, width) for _ in range(2)])
    queries = torch.randn(length, heads, width)
    alone = new_ops(dtype, 1, fp8_cache=fp8_cache)
    whole = alone.latent_attention(queries.flatten(1), cache, make_layout([(0, length)], tables[1:]), 10, 0.3)
    # Small steps then merge their spans in several rounds.
    monkeypatch.setattr(latent, "_PARTIAL_ROWS", 45)
    for start, stop in [(0, 1), (1, 17), (64, 65), (240, 260), (255, 256), (256, 257), (1022, 1026), (1029, 1030)]:
        layout = make_layout([(start, start + 1), (start, stop)], tables)
        step = torch.cat([queries[:1], queries[start:stop]])
        everything = ops.select_slots(step.flatten(1), step[..., 0].contiguous(), cache, layout, length, length)
        for own, selected in itertools.product((slice(0, 5), slice(3, 4)), (None, everything)):
            found = ops.latent_attention(step[:, own].flatten(1).contiguous(), cache, layout, 10, 0.3, selected)
            assert torch.equal(found[1:], whole[start:stop].unflatten(1, (heads, -1))[:, own].flatten(1))


@pytest.mark.parametrize(("heads", "width", "count"), [(7, 128, 256), (1, 1, 1), (3, 7, 20), (66, 2, 289)])
def test_the_selection_is_exact_with_ties_and_nan(cached_ops, reference, monkeypatch, heads, width, count):
    # The scratch then holds three tokens' scores at a time.
    monkeypatch.setattr(latent, "_RANKS", 3 * 768)
    keys = [integers(length, width) for length in (530, 17, 300)]
    keys[0][5, 0] = keys[2][:280, 0] = torch.nan
    cache, tables = filled_cache(cached_ops, keys)
    layout = make_layout([(510, 530), (0, 17), (286, 300)], tables)
    queries, weights = integers(51, heads * width), integers(51, heads)
    found = cached_ops.select_slots(queries, weights, cache, layout, count, 600)
    assert torch.equal(found, reference.select_slots(queries, weights, cache, layout, count, 600))


def test_a_score_of_minus_zero_ties_with_zero(float_ops):
    """The first position's score underflows from below."""
    cache, tables = filled_cache(float_ops, [torch.tensor([[1e-30], [0], [0]])])
    layout = make_layout([(2, 3)], tables)
    found = float_ops.select_slots(torch.ones(1, 1), torch.tensor([[-1e-30]]), cache, layout, 1, 3)
    assert found.tolist() == [[tables[0][0] * BLOCK_SIZE]]


def test_a_replay_follows_a_growing_context(float_ops):
    ops, queries, weights = float_ops, torch.randn(1, 3 * 10), torch.randn(1, 3)
    cache, tables = filled_cache(ops, [torch.randn(700, 10)])
    layout, matrices = make_layout([(4, 5)], tables), ops.pack_heads(torch.randn(3, 4, 8))

    def forward():
        selected = ops.select_slots(queries, weights, cache, layout, 300, 700)
        return ops.head_linear(ops.latent_attention(queries, cache, layout, 8, 0.3, selected), matrices)

    replay = ops.capture(forward)
    for length in (5, 301, 700):
        layout.context_lens[0] = length
        assert torch.equal(replay(), forward())


def test_bad_shapes_never_reach_a_kernel():
    ops, x, layout = CpuOps(torch.float32, 1), torch.randn(2, 12), make_layout([(3, 5)], [[0]])
    cache, weights, slots = VectorCache(torch.zeros(16, 6)), torch.ones(2, 2), layout.slots
    for message, op, *arguments in [
        ("not whole heads of size 5", ops.rotate, x, 5, rope_table(9, 4), slots),
        ("must be even and fit", ops.rotate, x, 6, rope_table(9, 8), slots),
        ("a matrix for each head", ops.pack_heads, x),
        ("not 2 heads of 7 or more", ops.head_linear, x, ops.pack_heads(torch.ones(2, 3, 7))),
        ("x must be", ops.store_vectors, x, cache, slots),
        ("cached vectors must be", ops.store_vectors, x, VectorCache(torch.zeros(16, 12).half()), slots),
        ("finite and positive", ops.store_vectors, x, VectorCache(torch.zeros(16, 12), 0), slots),
        ("1 to 2048 elements", ops.store_vectors, x, VectorCache(torch.zeros(16, 2049)), slots),
        ("weights must be", ops.select_slots, x, weights[:1], cache, layout, 2, 5),
        ("at least one position", ops.select_slots, x, weights, cache, layout, 0, 5),
        ("at least one token", ops.select_slots, x, weights, cache, layout, 2, 0),
        ("not part of a cached vector", ops.latent_attention, x, cache, layout, 7, 1),
        ("selected must be", ops.latent_attention, x, cache, layout, 4, 1, slots),
        ("scales must be", ops.scale_choices, ops.route(x, 2, "all"), torch.ones(11)),
    ]:
        with pytest.raises(ValueError, match=message):
            op(*arguments)
