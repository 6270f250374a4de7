"""With `deterministic`, a token's bits depend on neither its batch nor its chunk.

float32 is the sharper test: rounding to 16 bits hides most changes of order.
"""

import itertools

import pytest
import torch

from tests.kernels.cases import make_layout, make_sampling
from tests.kernels.cuda.compare import assert_matches, copy_to, random_cache, random_quantized, reference

pytestmark = pytest.mark.gpu
# The emulator is slow, and test_products.py gives it bfloat16.
DTYPES = [torch.float16, torch.float32, *[torch.bfloat16] * torch.cuda.is_available()]


@pytest.fixture(params=DTYPES, ids=str)
def ops(request, make_ops):
    return make_ops(request.param, deterministic=True)


def assert_same_bits(actual, expected):
    assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize(("tokens", "rows", "columns", "has_bias"), [(530, 40, 16, False), (70, 75, 203, True)])
def test_linear(ops, tokens, rows, columns, has_bias):
    check_linear(ops, tokens, rows, columns, has_bias)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU: too large to emulate")
def test_linear_at_a_size_where_cublas_splits_its_sums(ops):
    check_linear(ops, 300, 1024, 4096, False)


def check_linear(ops, tokens, rows, columns, has_bias):
    oracle = reference(ops.dtype)
    x = torch.randn(tokens, columns).to(ops.dtype)
    weight = oracle.pack(torch.randn(rows, columns) * columns**-0.5, torch.randn(rows) if has_bias else None)
    copy = copy_to(ops.device, weight)
    whole = ops.linear(copy_to(ops.device, x), copy)
    assert_matches(whole, oracle.linear(x, weight))
    for part in (slice(-1, None), slice(1, 38)):
        assert_same_bits(ops.linear(copy_to(ops.device, x[part]), copy), whole[part])


def test_quantized_linear(ops):
    """Wide enough that a small batch would otherwise be split."""
    x, weight = torch.randn(70, 512).to(ops.dtype), ops.pack_quantized(random_quantized(40, 512), torch.randn(40))
    whole = ops.linear(copy_to(ops.device, x), weight)
    for part in (slice(-1, None), slice(1, 18)):
        assert_same_bits(ops.linear(copy_to(ops.device, x[part]), weight), whole[part])


def test_linear_of_no_rows(ops):
    assert ops.linear(torch.empty(0, 16, dtype=ops.dtype, device=ops.device), ops.pack(torch.ones(3, 16))).shape == (
        0,
        3,
    )


@pytest.mark.parametrize(("heads", "head_size", "window"), [(2, 80, 0), (1, 128, 37)])
def test_attention(ops, heads, head_size, window):
    length, other = 110, (30, 33)
    tables, cache = random_cache(ops.dtype, [(0, length), other], 1, head_size)
    qkv = torch.randn(length, (heads + 2) * head_size).to(ops.dtype)
    copy = copy_to(ops.device, cache)

    def attend(spans, tables):
        rows = copy_to(ops.device, torch.cat([qkv[start:stop] for start, stop in spans]))
        return ops.attention(rows, copy, make_layout(spans, tables, ops.device), 0.1, window)

    whole = attend([(0, length)], tables[:1])
    assert_matches(
        whole, reference(ops.dtype).attention(qkv, cache, make_layout([(0, length)], tables[:1]), 0.1, window)
    )
    assert_same_bits(attend([(length - 1, length)], tables[:1]), whole[-1:])
    # Decodes and chunks that start and end on both sides of the tiles' edges, in one batch behind another sequence.
    chunks = list(itertools.pairwise([0, 1, 63, 64, 65, 101, 102, length]))
    assert_same_bits(attend([other, *chunks], [tables[1], *tables[:1] * len(chunks)])[3:], whole)


@pytest.mark.parametrize("width", [577, 2048])
def test_norm(ops, width):
    x, residual = torch.randn(2, 5, width).to(ops.dtype)
    weight = ops.vector(torch.randn(width))

    def norm(rows):
        addend, total = copy_to(ops.device, x[rows]), copy_to(ops.device, residual[rows])
        outputs = ops.add_norm(addend, total, weight, 1e-5), ops.add_layer_norm(addend, total, weight, weight, 1e-5)
        ops.norm_heads(total, weight, width, 1e-5)
        return torch.cat([*outputs, total], 1)

    assert_same_bits(torch.cat([norm([row]) for row in range(5)]), norm(slice(None)))


def test_sampling(make_ops):
    ops = make_ops(torch.float16, deterministic=True)
    # An odd width gives each row of the batch another alignment, and so another share for each thread.
    logits = torch.randn(4, 5001)

    def draw(rows):
        sampling = make_sampling(len(rows), top_k=900, top_p=0.8, seed=rows, position=7, device=ops.device)
        return ops.sample(copy_to(ops.device, logits[rows]), sampling).tolist()

    assert draw([0, 1, 2, 3]) == [draw([row])[0] for row in range(4)]
