import itertools
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from phalanx.kernels.checks.attention import AttentionTrials
from phalanx.kernels.checks.judge import Disagreement, Judge
from phalanx.kernels.checks.subject import Specimens, Subject
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.reference import ReferenceOps, to_cache
from tests.kernels.cases import assert_ignores_freed_blocks, make_layout, random_tables, rope_table


def poisoned_cache(ops, num_blocks, kv_heads, head_size):
    cache = ops.new_cache(num_blocks, kv_heads, head_size)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    return cache


def step(ops, cache, sequences, spans, tables, window):
    """Stores and attends to a span of each sequence's qkv."""
    qkv = torch.cat([sequence[start:stop] for sequence, (start, stop) in zip(sequences, spans, strict=True)])
    layout = make_layout(spans, tables)
    ops.rope_store(qkv, rope_table(600, cache.head_size), cache, layout)
    return ops.attention(qkv, cache, layout, cache.head_size**-0.5, window)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"),
    [(9, 3, 64), (2, 2, 8), (7, 1, 80), (4, 2, 2), (4, 1, 128), (5, 1, 22), (4, 1, 256)],
)
@pytest.mark.parametrize("window", [0, 1, 37])
def test_mixed_batch_matches_reference(ops, reference, rounds_inputs, heads, kv_heads, head_size, window):
    lengths, cached, scale = [290, 17, 48, 3], [270, 16, 1, 2], min(0.2, 26 / head_size)
    sequences = [torch.randn(length, (heads + 2 * kv_heads) * head_size) for length in lengths]
    tables, num_blocks = random_tables(lengths)
    ours = poisoned_cache(ops, num_blocks, kv_heads, head_size)
    theirs = poisoned_cache(reference, num_blocks, kv_heads, head_size)
    for spans in ([(0, stop) for stop in cached], list(zip(cached, lengths, strict=True))):
        layout, cos_sin = make_layout(spans, tables), rope_table(300, head_size)
        qkv = torch.cat([sequence[start:stop] for sequence, (start, stop) in zip(sequences, spans, strict=True)])
        rotated = qkv.clone()
        ops.rope_store(qkv, cos_sin, ours, layout)
        reference.rope_store(rotated, cos_sin, theirs, layout)
        assert_close(qkv, rotated)
        for part in (theirs.keys, theirs.values):
            part.copy_(part.to(ops.dtype))
        found = ops.attention(qkv, ours, layout, scale, window)
        expected = reference.attention(rotated, theirs, layout, scale, window)
        assert_close(found, expected, **{"atol": 2**-5, "rtol": 0} if rounds_inputs else {})
        assert (found - expected).norm() <= 2**-7 * expected.norm()


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (1, 1), (7, 1)])
@pytest.mark.parametrize("window", [0, 3, 100])
def test_a_token_has_the_same_bits_however_it_is_reached(ops, new_ops, heads, kv_heads, window):
    length, head_size = 530, 24
    sequence, neighbour = 3 * torch.randn(2, length, (heads + 2 * kv_heads) * head_size)
    alone = new_ops(ops.dtype, 1)
    tables, num_blocks = random_tables([length])
    whole = step(alone, alone.new_cache(num_blocks, kv_heads, head_size), [sequence], [(0, length)], tables, window)

    tables, num_blocks = random_tables([length, length], seed=1)
    cache = poisoned_cache(ops, num_blocks, kv_heads, head_size)
    cuts = [0, 1, 2, 15, 16, 17, 100, 251, *range(254, 260), 511, 514, 529, 530]
    for i, (start, stop) in enumerate(itertools.pairwise(cuts)):
        output = step(ops, cache, [neighbour, sequence], [(i, i + 1), (start, stop)], tables, window)
        assert torch.equal(output[1:], whole[start:stop])


@pytest.mark.parametrize(("window", "heads", "kv_heads"), [(1, 1, 1), (16, 7, 1), (37, 4, 2), (300, 1, 1)])
def test_freed_blocks_change_no_bit(ops, window, heads, kv_heads):
    assert_ignores_freed_blocks(ops, window, heads, kv_heads)


@pytest.mark.parametrize("trial", [AttentionTrials.decode, AttentionTrials.prefill])
def test_the_self_check_fails_a_kernel_that_gives_a_freed_block_a_weight_of_zero(trial):
    class Careless(CpuOps):
        def attention(self, qkv, cache, layout, *settings):
            return super().attention(qkv, cache, layout, *settings) + 0 * cache.values[layout.block_tables[0]].max()

    subject = Subject(Specimens(), 32, 1e-6, False, ("silu_gate", ()), vocab_size=1, scale=0.25)
    trials = AttentionTrials(Judge(Careless(torch.float32, 1)), 2, 1, 16, subject)
    trials.store()
    trial(trials, 0)
    with pytest.raises(Disagreement, match="nan for"):
        trial(trials, 512)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "window"), [(7, 1, 22, 0), (4, 2, 256, 37), (1, 1, 512, 20)]
)
def test_an_fp8_cache_with_gaps_matches_the_reference_in_any_chunks(new_ops, heads, kv_heads, head_size, window):
    ops, reference = new_ops(torch.bfloat16, 3, fp8_cache=True), ReferenceOps(torch.device("cpu"), torch.float32, True)
    sequence, (tables, num_blocks) = torch.randn(270, (heads + 2 * kv_heads) * head_size), random_tables([270])
    size, scales = ops.block_bytes(kv_heads, head_size), {"key_scale": 0.3, "value_scale": 0.005}
    memory = torch.full((num_blocks, size + 192), 255, dtype=torch.uint8)
    ours = replace(ops.cache_in(memory[:, 64 : 64 + size], kv_heads, head_size), **scales)
    theirs = replace(reference.new_cache(num_blocks, kv_heads, head_size), **scales)
    spans = itertools.pairwise([0, 1, 17, 255, 256, 257, 270])
    chunks = torch.cat([step(ops, ours, [sequence], [span], tables, window) for span in spans])
    assert torch.equal(chunks, step(ops, ours, [sequence], [(0, 270)], tables, window))
    assert_close(chunks, step(reference, theirs, [sequence], [(0, 270)], tables, window))
    assert (memory[:, :64] == 255).all()
    assert (memory[:, -128:] == 255).all()


def test_every_fp8_code_is_read_back(new_ops):
    ops, values = new_ops(torch.float32, 1, fp8_cache=True), torch.arange(256).byte().view(torch.float8_e4m3fn).float()
    qkv = torch.cat([torch.zeros(512), values])[None]
    output = step(ops, ops.new_cache(1, 1, 256), [qkv], [(0, 1)], [[0]], 0)
    assert_close(output[0], values, atol=0, rtol=0, equal_nan=True)


def test_the_cache_rounds_as_torch_does(cached_ops):
    """A first token attends to itself alone, so its output is its stored value."""
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25]
    edges = [65504, 65519, 65520, 2**-14, torch.inf, torch.nan]
    values = torch.cat([torch.tensor(ties + edges), torch.randn(500) * torch.logspace(-9, 5, 500)])
    qkv = torch.cat([torch.zeros(2 * len(values)), values])[None]
    output = step(cached_ops, cached_ops.new_cache(1, 1, len(values)), [qkv], [(0, 1)], [[0]], 0)
    assert_close(output[0], to_cache(values, cached_ops.cache_dtype, 1).float(), atol=0, rtol=0, equal_nan=True)
