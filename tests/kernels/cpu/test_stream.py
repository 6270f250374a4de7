"""Captures, the checks before a call, and what the back end holds on to."""

import dataclasses
import time
import weakref
from pathlib import Path

import psutil
import pytest
import torch

from phalanx.kernels.cpu.ops import CpuOps
from tests.kernels.cases import make_layout, make_sampling, rope_table

MIB = 1 << 20


def resident():
    return psutil.Process().memory_info().rss


def pool_threads():
    return {task for task in Path("/proc/self/task").iterdir() if (task / "comm").read_text() == "phalanx-cpu\n"}


def eventually(condition):
    for _ in range(1000):
        if condition():
            return True
        time.sleep(0.01)
    return False


class TinyModel:
    def __init__(self, ops):
        torch.manual_seed(1)
        self.ops, self.norm, self.cos_sin = ops, ops.vector(torch.rand(32)), rope_table(64, 8)
        self.table = ops.pack(torch.randn(50, 32))
        self.layers = [
            (ops.new_cache(8, 2, 8), *(ops.pack(torch.randn(shape)) for shape in [(64, 32), (48, 32), (32, 24)]))
            for _ in range(3)
        ]

    def logits(self, ids, layout, rows):
        ops, x = self.ops, None
        residual = ops.embed(ids, self.table, 0)
        for cache, to_qkv, up, down in self.layers:
            qkv = ops.linear(ops.add_norm(x, residual, self.norm, 1e-5), to_qkv)
            ops.rope_store(qkv, self.cos_sin, cache, layout)
            x = ops.add_norm(ops.attention(qkv, cache, layout, 0.3), residual, self.norm, 1e-5)
            x = ops.linear(ops.silu_gate(ops.linear(x, up)), down)
        return ops.linear(ops.take_rows(ops.add_norm(x, residual, self.norm, 1e-5), rows), self.table)


def test_replays_equal_eager_steps_as_the_inputs_change(ops):
    eager, captured = TinyModel(ops), TinyModel(ops)
    tables = [[4, 1, 6], [0, 5, 2]]
    ids, rows = torch.zeros(20, dtype=torch.int32), torch.tensor([3, 19], dtype=torch.int32)
    static, sampling = make_layout([(0, 10), (0, 10)], tables), make_sampling(2, temperature=30.0)
    logits = ops.capture(lambda: captured.logits(ids, static, rows))
    tokens = ops.capture(lambda: ops.sample(captured.logits(ids, static, rows), sampling))
    for spans in ([(0, 19), (0, 1)], [(19, 20), (1, 20)], [(20, 35), (20, 25)]):
        layout = make_layout(spans, tables)
        for name in ("positions", "slots", "query_starts", "context_lens"):
            getattr(static, name).copy_(getattr(layout, name))
        ids.random_(50)
        expected = eager.logits(ids, layout, rows)
        assert torch.equal(logits(), expected)
        assert torch.equal(tokens(), ops.sample(expected, sampling))


def test_a_step_may_sample_no_rows(ops):
    model, ids = TinyModel(ops), torch.zeros(3, dtype=torch.int32)
    layout, sampling = make_layout([(0, 3)], [[0]]), make_sampling(0)
    assert ops.capture(lambda: ops.sample(model.logits(ids, layout, ids[:0]), sampling))().shape == (0,)


def test_capturing_runs_nothing_and_a_failed_capture_ends(float_ops):
    x, residual, weight = torch.ones(1, 4), torch.zeros(1, 4), torch.ones(4)
    with pytest.raises(RuntimeError, match="inside another"):
        float_ops.capture(lambda: float_ops.capture(lambda: x))
    float_ops.capture(lambda: float_ops.add_norm(x, residual, weight, 1e-5))
    assert not residual.any()
    float_ops.add_norm(x, residual, weight, 1e-5)
    assert residual.all()


def test_a_capture_keeps_its_inputs_alive(float_ops):
    inputs = [torch.randn(2, 8)]
    alive = weakref.ref(inputs[0])
    replay = float_ops.capture(lambda: float_ops.silu_gate(inputs.pop()))
    assert torch.equal(replay(), float_ops.silu_gate(alive()))
    del replay
    assert alive() is None


def test_a_view_keeps_an_activation_from_being_reused(float_ops):
    x, y = torch.randn(2, 4, 16)

    def forward():
        view = float_ops.silu_gate(x)[1:]
        float_ops.silu_gate(y)
        return view

    assert torch.equal(float_ops.capture(forward)(), float_ops.silu_gate(x)[1:])


def test_activations_do_not_grow_with_layers_or_captures():
    ops, x, weight = CpuOps(torch.float32, 2), torch.randn(256, 1024), torch.ones(1024)

    def forward(tokens):
        hidden = x[:tokens]
        for _ in range(20):
            hidden = ops.add_norm(None, hidden, weight, 1e-5)
        return hidden

    before = resident()
    replays = [ops.capture(lambda tokens=tokens: forward(tokens)) for tokens in range(217, 257)]
    for replay in replays:
        replay()
    assert resident() - before < 12 * MIB  # Each of the 800 activations is about 1 MiB.


def test_weights_share_pages_and_are_returned():
    ops, matrix = CpuOps(torch.float32, 2), torch.randn(256, 256)
    before = resident()
    weights = [ops.pack(matrix) for _ in range(256)]
    assert 56 * MIB < resident() - before < 72 * MIB
    del weights
    assert resident() - before < 8 * MIB


def test_a_cache_is_not_committed_until_it_is_used():
    ops, before = CpuOps(torch.bfloat16, 1), resident()
    cache = ops.new_cache(1 << 15, 4, 64)
    assert cache.keys.nbytes == 256 * MIB
    assert resident() - before < 8 * MIB


def test_threads_sleep_when_idle_and_end_with_the_ops():
    others = pool_threads()
    ops = CpuOps(torch.float32, 4)
    ours = pool_threads() - others
    assert len(ours) == 3
    ops.silu_gate(torch.randn(64, 4096))
    assert eventually(lambda: all("(sleeping)" in (task / "status").read_text() for task in ours))
    del ops
    assert eventually(lambda: not any(task.exists() for task in ours))


def test_more_threads_than_cores_lose_no_chunk():
    ops, x = CpuOps(torch.float32, 9), torch.ones(5, 8192)
    residual, weight = torch.zeros(5, 8192), torch.ones(8192)
    replay = ops.capture(lambda: [ops.add_norm(x, residual, weight, 1e-5).shape for _ in range(100)] and residual)
    for _ in range(30):
        replay()
    assert (residual == 3000).all()


def test_bad_arguments_never_reach_a_kernel(reference):
    ops, x = CpuOps(torch.bfloat16, 1), torch.randn(2, 24)
    weight, cache, layout = ops.pack(x), ops.new_cache(1, 1, 8), make_layout([(0, 2)], [[0]])
    for message, call in [
        ("bfloat16, float16 or float32", lambda: CpuOps(torch.float64, 1)),
        ("at least one thread", lambda: CpuOps(torch.float32, 0)),
        ("must be a matrix", lambda: ops.pack(x[0])),
        ("bias must be", lambda: ops.pack(x, torch.zeros(3))),
        ("even size", lambda: ops.new_cache(1, 1, 7)),
        (r"\[any, 24\]", lambda: ops.linear(torch.randn(2, 23), weight)),
        ("not torch.bfloat16", lambda: ops.linear(x.bfloat16(), weight)),
        ("strides", lambda: ops.linear(torch.randn(24, 2).T, weight)),
        ("on meta", lambda: ops.linear(x.to("meta"), weight)),
        ("packed weight", lambda: ops.linear(x, reference.pack(x))),
        ("token_ids", lambda: ops.embed(torch.arange(2), weight, 0)),
        ("weight must be", lambda: ops.add_norm(None, x, torch.ones(23), 1e-5)),
        ("bias must be", lambda: ops.add_layer_norm(None, x, torch.ones(24), torch.ones(23), 1e-5)),
        ("whole heads", lambda: ops.norm_heads(x, torch.ones(12), 8, 1e-5)),
        ("within 24 columns", lambda: ops.norm_heads(x, torch.ones(32), 8, 1e-5)),
        ("two halves", lambda: ops.silu_gate(torch.randn(2, 3))),
        ("positions", lambda: ops.rope_store(x[:1], rope_table(2, 8), cache, layout)),
        ("not made by", lambda: ops.attention(x, reference.new_cache(1, 1, 8), layout, 1.0)),
        ("20 columns", lambda: ops.attention(torch.randn(2, 20), cache, layout, 1.0)),
        ("window", lambda: ops.attention(x, cache, layout, 1.0, -1)),
        ("query_starts", lambda: ops.attention(x, cache, dataclasses.replace(layout, query_starts=x), 1.0)),
        ("row of logits", lambda: ops.sample(x[:, ::2], make_sampling(2))),
        ("temperatures", lambda: ops.sample(x, make_sampling(3))),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
