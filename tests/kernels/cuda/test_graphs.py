"""A step can be captured in a CUDA graph: its launches depend on shapes alone."""

import dataclasses

import pytest
import torch

from tests.kernels.cases import make_layout, make_sampling, rope_table
from tests.kernels.cuda.compare import copy_to, random_cache, random_quantized

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("deterministic", [False, True])]
HEAD_SIZE, WIDTH = 16, 32


def decodes(ops, positions, tables):
    """The tensors of a step, which have the same shapes whatever the positions."""
    layout = make_layout([(p, p + 1) for p in positions], tables)
    token_ids = torch.tensor(positions, dtype=torch.int32) % WIDTH
    return copy_to(ops.device, token_ids, 1), copy_to(ops.device, layout, 1)


def every_op(ops, cache):
    square, wide = (ops.pack(torch.randn(rows, WIDTH) / 4) for rows in (WIDTH, 2 * WIDTH))
    sources = torch.arange(512, dtype=torch.int32) % WIDTH
    packed = ops.pack_quantized(dataclasses.replace(random_quantized(WIDTH, 512), columns=WIDTH, sources=sources))
    gain, cos_sin = ops.vector(torch.randn(WIDTH)), rope_table(300, HEAD_SIZE, ops.device)
    cache, sampling = copy_to(ops.device, cache), make_sampling(2, top_k=9, top_p=0.9, device=ops.device)

    def step(token_ids, layout):
        x = ops.add_norm(None, ops.embed(token_ids, square, 0), gain, 1e-5)
        qkv = ops.linear(ops.add_layer_norm(None, ops.gelu(ops.linear(x, packed)), gain, gain, 1e-5), wide)
        ops.norm_heads(qkv, gain, HEAD_SIZE, 1e-5)
        ops.rope_store(qkv, cos_sin, cache, layout)
        logits = ops.silu_gate(ops.linear(ops.attention(qkv, cache, layout, 0.25), wide)).float()
        return logits, ops.sample(logits, sampling)

    return step


def test_no_op_reads_a_tensor_on_the_host(make_ops, monkeypatch, deterministic):
    """Tensors on the meta device have shapes and no contents, so whatever would wait for the GPU raises."""
    import triton

    ops, launches = make_ops(torch.float16, deterministic), []
    ops.device = torch.device("meta")
    monkeypatch.setattr(ops._context, "launch", lambda name, *_: launches.append(name))
    monkeypatch.setattr(
        triton.runtime.KernelInterface,
        "__getitem__",
        lambda kernel, _: lambda *_, **__: launches.append(kernel.__name__),
    )
    tables, cache = random_cache(ops.dtype, [(0, 300)] * 2, 1, HEAD_SIZE)
    step = every_op(ops, cache)
    # A shape's first use also launches its other tiles, to compile them.
    step(*decodes(ops, [3, 299], tables))
    launches.clear()
    step(*decodes(ops, [3, 299], tables))
    middle = "add_parts gelu add_layer_norm norm_heads rope_store paged merge"
    if deterministic:
        middle = "gelu add_layer_norm product norm_heads rope_store paged merge product"
    assert launches == ["embed", "add_norm", "packed_product", *middle.split(), "silu_gate", "sample"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU: the emulator has no graphs")
def test_a_replay_follows_its_inputs(make_ops, deterministic):
    ops = make_ops(torch.float16, deterministic)
    tables, cache = random_cache(ops.dtype, [(0, 300)] * 2, 1, HEAD_SIZE)
    step, (token_ids, layout) = every_op(ops, cache), decodes(ops, [0, 1], tables)
    step(token_ids, layout)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(token_ids, layout)

    later_ids, later = decodes(ops, [299, 70], tables)
    token_ids.copy_(later_ids)
    for name in ("positions", "slots", "context_lens"):
        getattr(layout, name).copy_(getattr(later, name))
    graph.replay()
    torch.testing.assert_close(replayed, step(later_ids, later))
