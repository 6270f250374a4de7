"""Offsets past 2^31 elements, in every kernel. Only the last rows of each tensor are filled and compared."""

import dataclasses
import functools

import pytest
import torch

from phalanx.kernels.latent import VectorCache
from phalanx.kernels.ops import KVCache, KVLayers, Layout, Weight
from phalanx.kernels.recurrent import GroupNorm, StateHeads
from phalanx.protos import BLOCK_SIZE
from tests.kernels.cases import make_layout, make_sampling, rope_table
from tests.kernels.cuda.compare import assert_matches, copy_to, nan_cache, random_quantized, reference
from tests.kernels.cuda.mixers import CONVOLUTIONS, SCANS, convolution_inputs, scan_inputs, small_inputs, state_layout

pytestmark = pytest.mark.gpu
WIDTH = 1024
ROWS = 2**31 // WIDTH + 2
NEEDED_BYTES = 13 * 2**30
oracle = reference(torch.float16)


@pytest.fixture
def ops(make_ops, request):
    ops = make_ops(torch.float16, deterministic=True)
    if ops.device.type == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < NEEDED_BYTES:
            pytest.skip(f"needs {NEEDED_BYTES >> 30} GiB of free GPU memory")
        yield ops
        torch.cuda.empty_cache()
    else:
        from tests.kernels.cuda.emulator.huge import only_grid_ends

        with only_grid_ends(getattr(request, "param", 4)):
            yield ops


def ending_with(ops, last, rows=ROWS):
    """Zeros, and then the rows of `last`."""
    like = last.to(ops.device)
    tensor = like.new_empty(rows, *last.shape[1:])
    if tensor.is_cuda:
        tensor.zero_()
    tensor[-len(last) :] = like
    return tensor


def test_embed(ops):
    last = torch.randn(2, WIDTH).half()
    token_ids = ending_with(ops, torch.tensor([ROWS - 2, ROWS - 1], dtype=torch.int32))
    out = ops.embed(token_ids, Weight(ending_with(ops, last), None, ROWS, WIDTH), 0)
    assert torch.equal(out[-2:].cpu(), last)


def test_add_norm(ops):
    x, residual = torch.randn(2, 2, WIDTH).half()
    weight = torch.randn(WIDTH).half()
    out = ops.add_norm(ending_with(ops, x), ending_with(ops, residual), weight.to(ops.device), 1e-5)
    assert_matches(out[-2:], oracle.add_norm(x, residual, weight, 1e-5))


def test_add_layer_norm(ops):
    x, residual = torch.randn(2, 2, WIDTH).half()
    vectors = torch.randn(2, WIDTH).half()
    out = ops.add_layer_norm(ending_with(ops, x), ending_with(ops, residual), *vectors.to(ops.device), 1e-5)
    assert_matches(out[-2:], oracle.add_layer_norm(x, residual, *vectors, 1e-5))


def test_norm_heads(ops):
    qkv, weights = torch.randn(2, WIDTH).half(), torch.randn(WIDTH // 2).half()
    huge = ending_with(ops, qkv)
    ops.norm_heads(huge, weights.to(ops.device), 128, 1e-5)
    oracle.norm_heads(qkv, weights, 128, 1e-5)
    assert_matches(huge[-2:], qkv)


def test_copy_kv(ops):
    blocks = 2**31 // (BLOCK_SIZE * WIDTH) + 2
    like = torch.empty(0, dtype=torch.float16, device=ops.device)
    keys, values = (like.new_empty(blocks, 8, BLOCK_SIZE, WIDTH // 8) for _ in range(2))
    layers = KVLayers([KVCache(keys, values, 8, WIDTH // 8)])
    rows = torch.randn(layers.rows_shape(BLOCK_SIZE)).half().to(ops.device)
    ops.copy_in(layers, torch.tensor([blocks - 1], dtype=torch.int32, device=ops.device), rows)
    assert torch.equal(keys[-1, -1, -1], rows[-1, -1, 0, 0])
    out = rows.new_empty(*layers.rows_shape(1))
    ops.copy_out(layers, torch.tensor([blocks * BLOCK_SIZE - 1], dtype=torch.int32, device=ops.device), out)
    assert torch.equal(out[-1, 0], rows[-1, -1])


def test_gelu(ops):
    x = torch.randn(2, WIDTH).half()
    assert_matches(ops.gelu(ending_with(ops, x))[-2:], oracle.gelu(x))


def test_silu_gate(ops):
    x = torch.randn(2, 2 * WIDTH).half()
    assert_matches(ops.silu_gate(ending_with(ops, x))[-2:], oracle.silu_gate(x))


def test_sigmoid_gate_and_squared_relu(ops):
    x, gate = torch.randn(2, 2, WIDTH).half()
    huge = ending_with(ops, x)
    assert_matches(ops.squared_relu(huge)[-2:], oracle.squared_relu(x))
    ops.sigmoid_gate(huge, ending_with(ops, gate))
    oracle.sigmoid_gate(x, gate)
    assert_matches(huge[-2:], x)


def test_norm_groups(ops):
    x, squares = torch.randn(2, WIDTH).half(), torch.rand(2, 4) * WIDTH
    huge, norm = ending_with(ops, x), GroupNorm(StateHeads(4, 0, 2, 1, WIDTH // 4), torch.randn(WIDTH), 1e-5)
    ops.norm_groups(huge, copy_to(ops.device, norm), ending_with(ops, squares))
    oracle.norm_groups(x, norm, squares)
    assert_matches(huge[-2:], x)


def test_float_linear(ops):
    x, matrix = torch.randn(2, WIDTH).half(), torch.randn(3, WIDTH) / 32
    assert_matches(ops.float_linear(ending_with(ops, x), matrix.to(ops.device))[-2:], oracle.float_linear(x, matrix))


@pytest.mark.parametrize("op", [*CONVOLUTIONS, *SCANS])
def test_a_pool_of_states(ops, op):
    inputs = small_inputs(op, torch.float16, 5, 2)
    expected, expected_states = inputs.run(oracle, [5], [0], {3: 1, 4: 0})
    far = 2**31 // inputs.states[0].numel() + 1
    arguments = inputs.arguments(ops.device, state_layout([5], [far], {3: far + 1, 4: far}, 5))
    arguments[-2] = ending_with(ops, inputs.states, far + 2)
    assert_matches(getattr(ops, op)(*arguments), expected)
    assert_matches(arguments[-2][-2:], expected_states)


@pytest.mark.parametrize("op", [*CONVOLUTIONS, *SCANS])
def test_the_rows_of_a_recurrent_op(ops, op):
    """The rows before the one sequence belong to none, so that they cost nothing."""
    if op in SCANS:
        inputs = scan_inputs(op, torch.float16, 4, 1, StateHeads(1, 0, 1, 500, 8))
    else:
        inputs = convolution_inputs(op, torch.float16, 4, 1, 3, WIDTH)
    expected, _ = inputs.run(oracle, [4], [0], {})
    tokens = 2**31 // inputs.rows[0].shape[1] + 5
    *rows, parameters, states, layout = inputs.arguments(ops.device, state_layout([4], [0], {}, 0))
    layout = dataclasses.replace(
        layout, query_starts=layout.query_starts + tokens - 4, stores=layout.stores.new_full([tokens], -1)
    )
    out = getattr(ops, op)(*(ending_with(ops, part, tokens) for part in rows), parameters, states, layout)
    assert_matches(out[-4:], expected)


def test_sample(ops):
    logits = torch.randn(2, 300)
    strided = logits.to(ops.device).new_empty(2**31 + 301).as_strided((2, 300), (2**31 + 1, 1)).copy_(logits)
    sampling = make_sampling(2, top_p=0.9)
    assert ops.sample(strided, copy_to(ops.device, sampling)).tolist() == oracle.sample(logits, sampling).tolist()


@pytest.mark.parametrize(("tokens", "rows"), [(ROWS, 2), (2, ROWS)], ids=["x", "weight"])
def test_linear_inputs(ops, tokens, rows):
    x, matrix = (torch.randn(2, 2, WIDTH) / 4).half()
    out = ops.linear(ending_with(ops, x, tokens), Weight(ending_with(ops, matrix, rows), None, rows, WIDTH))
    assert_matches(out[-2:, -2:], oracle.linear(x, oracle.pack(matrix)))


def test_linear_output(ops):
    x, matrix = torch.randn(2, 2, 16).half()
    out = ops.linear(ending_with(ops, x), Weight(ending_with(ops, matrix, WIDTH), None, WIDTH, 16))
    assert_matches(out[-2:, -2:], oracle.linear(x, oracle.pack(matrix)))


@pytest.mark.parametrize(("rows", "columns"), [(2, WIDTH), (WIDTH, 128)], ids=["x", "out"])
def test_quantized_linear(ops, rows, columns):
    x, matrix = torch.randn(2, columns).half(), random_quantized(rows, columns)
    out = ops.linear(ending_with(ops, x), ops.pack_quantized(matrix))
    assert_matches(out[-2:, -2:], oracle.linear(x, oracle.pack_quantized(matrix))[:, -2:])


def test_quantized_weights(ops):
    """The second step of a weight with this many rows lies 2^31 words after the first."""
    x, matrix = torch.randn(2, 128).half(), random_quantized(2, 128)
    weight = ops.pack_quantized(matrix)
    steps, rows, words = weight.data.shape
    if steps != 2:
        pytest.skip("without tensor cores a step is shorter, and the weight would not fit")
    far = weight.data.new_empty(2**31 + rows * words).as_strided((2, rows, words), (2**31, words, 1))
    far.copy_(weight.data)
    far = far.as_strided((steps, 2**31 // words, words), (0, 0, 0))
    out = ops.linear(x.to(ops.device), dataclasses.replace(weight, data=far))
    assert_matches(out, oracle.linear(x, oracle.pack_quantized(matrix)))


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_cache(ops, deterministic):
    ops.deterministic = deterministic
    first_far = 2**31 // (2 * BLOCK_SIZE * 64)
    blocks = torch.empty(0, device=ops.device).half().new_empty(first_far + 6, 2, BLOCK_SIZE, 64)
    # The values lie one block after the keys, to halve the memory.
    caches = KVCache(blocks[:-1], blocks[1:], 2, 64), nan_cache(torch.float16, 3, 2, 64)
    spans, cos_sin = [(0, 7), (0, 1)], rope_table(7, 64)
    far, near = make_layout(spans, [[first_far + 4], [first_far]], ops.device), make_layout(spans, [[0], [2]])
    qkv = torch.randn(8, 8 * 64).half()
    copy = copy_to(ops.device, qkv)
    ops.rope_store(copy, cos_sin.to(ops.device), caches[0], far)
    oracle.rope_store(qkv, cos_sin, caches[1], near)
    assert_matches(ops.attention(copy, caches[0], far, 0.125), oracle.attention(qkv, caches[1], near, 0.125))


def test_a_cache_of_vectors(ops):
    first_far = 2**31 // (BLOCK_SIZE * 32)
    far, near = make_layout([(0, 7)], [[first_far + 1]], ops.device), make_layout([(0, 7)], [[0]])
    x, weights, results = torch.randn(7, 32).half(), torch.ones(7, 1), []
    for each, layout, blocks in (ops, far, first_far + 2), (oracle, near, 1):
        own = x.to(each.device)
        cache = VectorCache(own.new_empty(blocks * BLOCK_SIZE, 32))
        each.store_vectors(own, cache, layout.slots)
        selected = each.select_slots(own, weights.to(each.device), cache, layout, 3, 7)
        results.append(torch.cat([each.latent_attention(own, cache, layout, 16, 0.1, s) for s in (None, selected)]))
    assert_matches(*results)


# The last programs of this grid are spares for splitting contexts, so the emulator must run more of them.
@pytest.mark.parametrize("ops", [48], indirect=True)
def test_queries_and_their_outputs(ops):
    """A prefill and a decode behind one long prompt, which a window and a table of one repeated block make cheap."""
    ops.deterministic = False
    heads, head_size = WIDTH // 64, 64
    near, cos_sin = make_layout([(0, 2), (0, 1)], [[1], [2]]), rope_table(2, head_size)
    filler = 2**31 // WIDTH
    blocks = filler // BLOCK_SIZE
    ints = functools.partial(torch.tensor, dtype=torch.int32, device=ops.device)
    far = Layout(
        positions=ending_with(ops, near.positions, filler + 3),
        slots=ending_with(ops, near.slots, filler + 3),
        query_starts=ints([0, filler, filler + 2, filler + 3]),
        context_lens=ints([filler, 2, 1]),
        table_starts=ints([0, blocks, blocks + 1]),
        block_tables=ending_with(ops, near.block_tables, blocks + 2),
        max_query_len=filler,
    )
    qkv, cache = torch.randn(3, (heads + 2) * head_size).half(), nan_cache(torch.float16, 3, 1, head_size)
    cache.keys[0] = cache.values[0] = 0
    huge, copy = ending_with(ops, qkv, filler + 3), copy_to(ops.device, cache)
    ops.rope_store(huge, cos_sin.to(ops.device), copy, far)
    oracle.rope_store(qkv, cos_sin, cache, near)
    assert_matches(ops.attention(huge, copy, far, 0.125, 4)[-3:], oracle.attention(qkv, cache, near, 0.125, 4))
