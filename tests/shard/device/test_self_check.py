"""The self-check on the native CPU kernels, in one process."""

import pytest
import torch

from phalanx.errors import ConfigError
from phalanx.kernels.cpu.fused import CpuFusion
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.cpu.stream import Stream
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from phalanx.shard.device import devices
from tests.models import save_tiny
from tests.packing import save_packed
from tests.shard.models.cases import save_case
from tests.shard.planted import PATHS, plant
from tests.shard.stand_ins import greedy_step, self_check

USERS = {"add_layer_norm": "gpt2", "gelu": "gpt2", "linear_int4": "awq", "linear_int8": "int8"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save_tiny(root / "qwen3", "qwen3", head_dim=16, intermediate_size=192, tie_word_embeddings=True)
    save_tiny(root / "gpt2", "gpt2")
    save_packed(root / "qwen3", root / "awq", "awq", 32)
    (root / "int8").symlink_to(root / "qwen3")
    return root


def check(folder, avoided=(), dtype=torch.float16):
    return self_check(folder, CpuOps(dtype, 1, avoided=avoided), quantization="int8" * (folder.name == "int8"))


def logprobs(runner):
    runner.join(Group(), 4 * (groups := runner.decoder.cache_plan.groups))
    steps = ([range(20), [5]], [20, 1]), ([[7], [8]], [21, 2])
    responses = [runner.launch(greedy_step(*step, [[0, 1], [2]], groups=groups)).wait() for step in steps]
    return [value for r in responses for value in (*r.token_ids, *(entry.logprob for entry in r.logprobs))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("model", ["qwen3", "gpt2", "awq", "int8"])
def test_sound_kernels_pass(folders, model, dtype):
    assert check(folders / model, dtype=dtype)[1] == {}


@pytest.mark.parametrize("kernel", PATHS)
def test_a_wrong_kernel_alone_is_named_and_its_safe_path_is_right(folders, monkeypatch, kernel):
    folder = folders / USERS.get(kernel, "qwen3")
    expected = logprobs(check(folder)[0])
    plant(monkeypatch.setattr, kernel)
    runner, failed = check(folder)
    assert list(failed) == [PATHS[kernel]]
    runner, failed = check(folder, avoided=failed)
    assert failed == {}
    assert logprobs(runner) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("kernel", ["embed", "linear", "add", "add_norm", "norm_heads", "silu_gate", "attention"])
@pytest.mark.parametrize(
    "spoil", [lambda out: out[-1, -1:].fill_(torch.nan), lambda out: out.mul_(1.05)], ids=["one-nan", "five-percent"]
)
def test_small_faults_are_found(folders, monkeypatch, kernel, spoil):
    plant(monkeypatch.setattr, kernel, spoil)
    assert list(check(folders / "qwen3", dtype=torch.float16)[1]) == [kernel]


def test_a_fault_in_one_of_the_models_own_shapes_is_found(folders, tiny, monkeypatch):
    plant(monkeypatch.setattr, "linear", lambda out: out.neg_() if out.shape == (2, 2 * 192) else None)
    assert "with a 384 x 96 matrix and a batch of 2" in check(folders / "qwen3")[1]["linear"]
    assert check(tiny)[1] == {}


def test_an_exception_is_a_failure_but_a_broken_device_is_not_survived(folders, monkeypatch):
    def fail(_):
        raise errors.pop()

    errors = [RuntimeError("CUDA error: an illegal memory access"), ValueError("no\ngood " * 1000)]
    plant(monkeypatch.setattr, "silu_gate", fail)
    reason = check(folders / "qwen3")[1]["silu_gate"]
    assert reason.startswith("ValueError: no good no good") and len(reason) < 600
    with pytest.raises(RuntimeError, match="illegal"):
        check(folders / "qwen3")


def test_a_safe_path_that_fails_too_is_an_error(folders, monkeypatch):
    monkeypatch.setattr("phalanx.kernels.tuned.linear_in_pieces", lambda x, weight: x.new_ones(len(x), weight.rows))
    with pytest.raises(ConfigError, match="linear failed its self-check, and so did its safe path"):
        check(folders / "qwen3", avoided=["linear"])


def test_safe_products_hold_no_more_memory(folders):
    def held(model, avoided):
        weight = check(folders / model, avoided)[0].decoder._layers[0][1].body.up
        return weight.data.nbytes / (weight.rows * weight.columns)

    assert [held("qwen3", ["linear"]), held("int8", ["quantized_linear"]), held("awq", ["quantized_linear"])] == [
        2,
        1,
        0.5,
    ]


@pytest.mark.parametrize(("path", "is_exact"), [("sample", True), ("embed", True), ("linear", False), ("all", False)])
def test_deterministic_takes_only_safe_paths_that_keep_its_promise(path, is_exact):
    wanted = pb.Slice(dtype="float32", threads=1, fallbacks={path: "it is wrong"})
    assert (type(devices.open_ops(wanted, print)) is ReferenceOps) == (path == "all")
    wanted.deterministic = True
    if is_exact:
        assert devices.open_ops(wanted, print).avoided == {path}
    else:
        with pytest.raises(ConfigError, match=rf"--deterministic cannot be kept: .* {path} \(it is wrong\)"):
            devices.open_ops(wanted, print)


@pytest.mark.parametrize(
    ("case", "kernel", "path"),
    [
        ("granitemoe", "route", "route"),
        ("granitemoe", "scale", "scale"),
        ("qwen2_moe", "mix_experts", "mix_experts"),
        ("gpt_oss", "experts_dense", "expert_linear"),
        ("gpt_oss", "clamped_gate", "clamped_gate"),
        ("gemma2", "gelu_gate", "gelu_gate"),
        ("olmo2", "head_squares", "head_squares"),
        ("olmo2", "norm_across", "norm_across"),
    ],
)
def test_a_kernel_that_only_some_families_use_is_checked_and_has_a_safe_path(tmp_path, monkeypatch, case, kernel, path):
    save_case(tmp_path, case)
    runner, failed = check(tmp_path, dtype=torch.float32)
    expected, call = logprobs(runner), Stream.call
    assert failed == {}

    def wrong(stream, name, *arguments, **options):
        call(stream, name, *arguments, **options)
        for tensor in arguments if name == kernel else ():
            if isinstance(tensor, torch.Tensor) and tensor.dim() == 2 and tensor.is_floating_point():
                tensor[-1] += 1

    monkeypatch.setattr(Stream, "call", wrong)
    assert list(check(tmp_path, dtype=torch.float32)[1]) == [path]
    runner, failed = check(tmp_path, [path], torch.float32)
    assert failed == {}
    assert logprobs(runner) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("op", ["add_norm", "attention", "linear"])
def test_each_fused_op_of_a_model_without_a_dense_mlp_is_checked(tmp_path, monkeypatch, op):
    save_case(tmp_path, "granitemoe")
    sound = getattr(CpuFusion, op)

    def wrong(*arguments):
        result = sound(*arguments)
        (arguments[-1] if result is None else result).mul_(1.1)
        return result

    monkeypatch.setattr(CpuFusion, op, wrong)
    assert list(check(tmp_path, dtype=torch.bfloat16)[1]) == ["fusion"]
