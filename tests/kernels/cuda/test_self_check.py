"""The self-check on the CUDA kernels, with wrong ones planted among them."""

import pytest
import torch

from phalanx.kernels.cuda.compiler import CompileError
from tests.kernels.cuda.test_llama import VOCABULARY, check_generation, one_layer
from tests.packing import save_packed
from tests.shard.stand_ins import self_check

pytestmark = pytest.mark.gpu
triton = pytest.importorskip("triton")


@pytest.fixture
def awq(tmp_path):
    model = one_layer("qwen3", hidden_size=32, intermediate_size=32, num_key_value_heads=1, head_dim=16)
    model.half().save_pretrained(tmp_path / "dense")
    model.float().load_state_dict(save_packed(tmp_path / "dense", tmp_path / "awq", "awq", 32))
    return tmp_path / "awq", model


def check(folder, ops):
    return self_check(folder, ops, vocab_size=VOCABULARY)[1]


def plant_cuda(monkeypatch, *kernels):
    """Each launch leaves out the last thread block along its first axis, which is mostly the last token."""
    from phalanx.kernels.cuda.driver import Context

    launch = Context.launch

    def wrong(context, name, grid, threads, first, *arguments):
        if name in kernels and name not in ("rope_store", "norm_heads", "copy_kv", "rotate", "store_vectors"):
            first.fill_(1)
        launch(context, name, (grid[0] - (name in kernels), grid[1]), threads, first, *arguments)

    monkeypatch.setattr(Context, "launch", wrong)


def plant_triton(monkeypatch, kernel, spoil, **when):
    """`spoil` gets the kernel's output, after each launch that has these constants."""
    select = triton.runtime.KernelInterface.__getitem__

    def launcher(function, grid):
        def launch(out, *arguments, **constants):
            select(function, grid)(out, *arguments, **constants)
            if function.__name__ == kernel and when.items() <= constants.items():
                spoil(out)

        return launch

    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", launcher)


def settle(folder, make_ops, deterministic=False):
    """What a server does: loads again until nothing more fails. Returns the ops, and what each load found."""
    rounds = []
    while True:
        avoided = [path for found in rounds for path in found]
        if not (found := check(folder, make_ops(torch.float16, deterministic, avoided))):
            return make_ops(torch.float16, deterministic, avoided), rounds
        rounds.append(found)


@pytest.mark.parametrize("deterministic", [False, True])
def test_sound_kernels_pass(make_ops, awq, deterministic):
    assert check(awq[0], make_ops(torch.float16, deterministic)) == {}


def test_wrong_cuda_kernels_are_replaced(make_ops, awq, monkeypatch):
    wrong = {"embed", "add_norm", "norm_heads", "rope_store", "copy_kv", "sample"}
    plant_cuda(monkeypatch, *wrong)
    ops, rounds = settle(awq[0], make_ops)
    # The copy is tried on what rope_store wrote, so only once that is right.
    assert list(map(set, rounds)) == [wrong - {"copy_kv"}, {"copy_kv"}]
    assert ops.graph_safe and ops.graph_safe_prefill
    check_generation(ops, *awq, monkeypatch, 0.03, waits=True)


@pytest.mark.parametrize(
    ("kernel", "path", "prefill_graphs"), [("merge", "attention:decode", True), ("paged", "attention:prefill", False)]
)
def test_one_kernel_of_attention_and_one_tile_are_replaced(make_ops, awq, monkeypatch, kernel, path, prefill_graphs):
    plant_triton(monkeypatch, kernel, lambda out: out[-1:, :8].neg_(), **({"ROWS": 64} if kernel == "paged" else {}))
    plant_triton(monkeypatch, "packed_product", lambda out: out[:, -1].neg_(), TOKENS=16)
    ops, rounds = settle(awq[0], make_ops)
    assert list(map(set, rounds)) == [{path, "quantized_linear:16"}]
    assert (ops.graph_safe, ops.graph_safe_prefill) == (True, prefill_graphs)
    check_generation(ops, *awq, monkeypatch, 0.03, waits=True)


def test_what_does_not_compile_is_replaced(make_ops, awq, monkeypatch):
    from phalanx.kernels.cuda import base as module

    def refuse(*_):
        raise CompileError("ptxas fatal")

    build = module.build_cubin
    monkeypatch.setattr(
        module, "build_cubin", lambda path, *rest: (refuse if path.name == "norm.cu" else build)(path, *rest)
    )
    for kernel in ("packed_product", "paged"):
        plant_triton(monkeypatch, kernel, refuse)
    ops, (unbuilt, failed) = settle(awq[0], make_ops)
    assert {path.partition(":")[0] for path in unbuilt} == {"add_norm", "quantized_linear"}
    assert "attention:decode" in failed
    assert all("ptxas fatal" in reason for reason in (unbuilt | failed).values())
    assert not ops.graph_safe
    check_generation(ops, *awq, monkeypatch, 0.03, waits=True)


def test_the_deterministic_product_is_checked(make_ops, awq, monkeypatch):
    plant_triton(monkeypatch, "product", lambda out: out[-1].neg_())
    assert list(check(awq[0], make_ops(torch.float16, deterministic=True))) == ["linear"]


def test_a_wrong_cublas_is_replaced_by_a_kernel_of_ours(make_ops, awq, monkeypatch):
    from phalanx.kernels.cuda.products import dense

    monkeypatch.setattr(dense, "_cublas", lambda *arguments, right=dense._cublas: -right(*arguments))
    assert list(check(awq[0], make_ops(torch.float16))) == ["linear"]
    assert check(awq[0], ops := make_ops(torch.float16, avoided=["linear"])) == {} and ops.graph_safe
