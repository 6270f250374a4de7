"""Every candidate of `linear` and `float_linear`, against the same product in float64."""

import pytest
import torch

from phalanx.kernels.checks.judge import Disagreement
from phalanx.kernels.checks.subject import Specimens, Subject
from phalanx.kernels.checks.trials import trials
from tests.kernels.cuda.compare import assert_matches, rounded
from tests.kernels.cuda.products import CODINGS, MINIFLOATS, forced, offered, pack, random_matrix, scattered
from tests.kernels.cuda.test_self_check import plant_triton

pytestmark = pytest.mark.gpu
HAS_GPU = torch.cuda.is_available()
# A GPU runs the sweeps in seconds, and the emulator only on request.
SWEEP = () if HAS_GPU else pytest.mark.large


def sample(cases, usual):
    return [pytest.param(*case, marks=() if case in usual else SWEEP) for case in cases]


def expected(x, matrix, bias, rounds):
    values = matrix.to(x.dtype) if isinstance(matrix, torch.Tensor) else matrix.dense()
    if rounds:
        codes, scales = rounded(x, group := 0 if matrix.row_scales is not None else 128)
        x = codes.double() * scales.T.repeat_interleave(group or x.shape[1], 1)
    return x.double() @ values.double().T + (0 if bias is None else bias)


def check_candidates(ops, matrix, counts, has_bias=True):
    """Each candidate takes those counts of tokens that it is offered for. Returns the candidates' names."""
    rows, columns = matrix.shape if isinstance(matrix, torch.Tensor) else (matrix.rows, matrix.columns)
    bias = torch.randn(rows).to(ops.dtype) if has_bias else None
    x, weight = torch.randn(max(counts), columns).to(ops.dtype), pack(ops, matrix, bias)
    on_device = x.to(ops.device)
    default, *others = offered(ops, ops.linear, on_device, weight)
    wanted = {rounds: expected(x, matrix, bias, rounds).to(x.dtype) for rounds in {False, default.rounds_inputs}}
    whole = ops.linear(on_device, weight) if ops.deterministic else None
    for candidate in default, *others:
        taken = [tokens for tokens in counts if tokens in candidate.sizes]
        assert taken, candidate.name
        for tokens in {taken[0], taken[-1]} if HAS_GPU or candidate is default else taken[:1]:
            actual = forced(ops, candidate, ops.linear, on_device[-tokens:].clone(), weight)
            rounds = candidate.rounds_inputs and (candidate is not default or ops.deterministic or tokens > 32)
            try:
                assert_matches(actual, wanted[rounds][-tokens:])
                # On a GPU other bits only rule a candidate out. Its default must hold.
                if ops.deterministic and (candidate is default or not HAS_GPU):
                    assert candidate.invariant and torch.equal(actual, whole[-tokens:])
            except AssertionError as error:
                raise AssertionError(f"{candidate.name} with {tokens} tokens: {error}") from None
    assert not ops.unbuilt
    return [each.name for each in (default, *others)]


@pytest.mark.parametrize(
    ("coding", "dtype", "deterministic"),
    sample(
        [(c, t, d) for c in CODINGS for t in (torch.bfloat16, torch.float16, torch.float32) for d in (False, True)],
        [
            ("dense", torch.bfloat16, True),
            ("int4", torch.float16, False),
            ("fp8/128", torch.bfloat16, False),
        ],
    ),
    ids=str,
)
def test_every_candidate_on_a_ragged_shape(make_ops, coding, dtype, deterministic):
    """Sums are split unevenly, and unless groups prevent it they end in part of a step."""
    columns = 96 if dtype == torch.float32 else {"fp8/128": 640, "dense": 523, "int4": 96}.get(coding, 544)
    ops, counts = make_ops(dtype, deterministic), (3, 70) if deterministic else (3, 70, 259)
    names = check_candidates(ops, random_matrix(67, columns, coding), counts)
    assert len(set(names)) == len(names) <= 8
    assert any("cublas" in name for name in names) != deterministic


@pytest.mark.parametrize(
    ("coding", "dtype", "deterministic"),
    sample(
        [(c, t, d) for c in ("fp8", "fp8/128") for t in (torch.bfloat16, torch.float16) for d in (False, True)],
        [("fp8", torch.bfloat16, False), ("fp8/128", torch.float16, True)],
    ),
    ids=str,
)
def test_every_candidate_on_fp8_tensor_cores(make_ops, coding, dtype, deterministic):
    ops = make_ops(dtype, deterministic, architecture=89)
    ops.fp8_inputs = True
    matrix = random_matrix(80, 544 if coding == "fp8" else 640, coding)
    names = check_candidates(ops, matrix, (3, 35))
    assert any(name.startswith("fp8-") for name in names)
    if coding == "fp8":
        assert ("scaled-mm" in names) == (dtype == torch.bfloat16 and not deterministic)


@pytest.mark.parametrize(
    ("architecture", "fp8_inputs", "coding"), [(89, False, "fp8"), (89, True, "fp8/32"), (89, True, "nvfp4")]
)
def test_other_checkpoints_and_codings_never_round(make_ops, architecture, fp8_inputs, coding):
    ops = make_ops(torch.bfloat16, architecture=architecture)
    ops.fp8_inputs = fp8_inputs
    x, weight = torch.empty(0, 128).to(ops.device, ops.dtype), pack(ops, random_matrix(16, 128, coding))
    assert not any(each.rounds_inputs for each in offered(ops, ops.linear, x, weight))
    assert list(ops.product_paths(weight)) == ["minifloat_linear"]


@pytest.mark.parametrize("avoided", ["fp8_linear", "minifloat_linear"])
def test_an_avoided_path_gives_way_to_one_that_does_not_round(make_ops, avoided):
    ops = make_ops(torch.float16, architecture=89)
    ops.fp8_inputs = True
    x, matrix = torch.randn(33, 256).half(), random_matrix(16, 256, "fp8/128")
    weight = pack(ops, matrix)
    assert list(ops.product_paths(weight)) == ["minifloat_linear", "fp8_linear"]
    assert_matches(ops.linear(x.to(ops.device), weight), expected(x, matrix, None, True).half())
    ops.avoided.add(avoided)
    assert list(ops.product_paths(weight)) == ["minifloat_linear"]
    assert_matches(ops.linear(x.to(ops.device), weight), expected(x, matrix, None, False).half())


@pytest.mark.parametrize(("coding",), sample([(c,) for c in ("int8", *MINIFLOATS)], [("int8",), ("fp8/32",)]))
def test_a_weight_is_widened_in_pieces(make_ops, monkeypatch, coding):
    from phalanx.kernels.cuda.products import libraries

    monkeypatch.setattr(libraries, "_PIECE_BYTES", 128 * 128 * 2)
    ops, matrix = make_ops(torch.float16), scattered(random_matrix(259, 128, coding), 100)
    x, weight = torch.randn(5, 100).half(), pack(ops, matrix)
    library = offered(ops, ops.linear, x.to(ops.device), weight)[-1]
    heights, mm = [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda x, piece, out: (heights.append(piece.shape[1]), mm(x, piece, out=out)))
    assert_matches(forced(ops, library, ops.linear, x.to(ops.device), weight), expected(x, matrix, None, False).half())
    assert heights == [128, 128, 3]


@pytest.mark.parametrize(("coding", "rounds"), sample([("dense", 0), ("nvfp4", 0), ("fp8/128", 1)], [("fp8/128", 1)]))
def test_a_share_of_the_rows_has_the_bits_of_the_whole(make_ops, coding, rounds):
    ops = make_ops(torch.bfloat16, deterministic=True, architecture=89 if rounds else 80)
    ops.fp8_inputs = bool(rounds)
    x, matrix = torch.randn(3, 384).to(ops.device, ops.dtype), random_matrix(100, 384, coding)
    share = matrix[37:] if coding == "dense" else matrix.take_rows(torch.arange(37, 100))
    assert torch.equal(ops.linear(x, pack(ops, share)), ops.linear(x, pack(ops, matrix))[:, 37:])


@pytest.mark.parametrize("deterministic", [False, True])
def test_nan_reaches_its_own_token_through_fp8_tensor_cores(make_ops, deterministic):
    ops = make_ops(torch.bfloat16, deterministic, architecture=89)
    ops.fp8_inputs = True
    x = torch.randn(33, 256).bfloat16()
    x[0, 130], x[1] = torch.nan, 0
    out = ops.linear(x.to(ops.device), pack(ops, random_matrix(16, 256, "fp8/128"))).cpu()
    assert out[0].isnan().all() and not out[1].any() and out[2:].isfinite().all()


@pytest.mark.parametrize(("dtype", "deterministic"), [(torch.bfloat16, False), (torch.float16, True)], ids=str)
def test_every_candidate_of_a_router_keeps_float32(make_ops, dtype, deterministic):
    """One TF32 product would be off by a thousandth."""
    ops, x, matrix = make_ops(dtype, deterministic), torch.randn(35, 520).to(dtype), torch.randn(19, 520) / 23
    inputs = x.to(ops.device), matrix.to(ops.device)
    whole = ops.float_linear(*inputs)
    for candidate in offered(ops, ops.float_linear, *inputs):
        actual = forced(ops, candidate, ops.float_linear, inputs[0][2:], inputs[1])
        assert_matches(actual, (x[2:].double() @ matrix.double().T).float())
        assert not deterministic or HAS_GPU or torch.equal(actual, whole[2:]), candidate.name


@pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU: too large to emulate")
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("coding", ["dense", "int4", "fp8", "fp8/128", "nvfp4"])
def test_every_candidate_on_a_real_layer(make_ops, coding, deterministic):
    ops = make_ops(torch.bfloat16, deterministic)
    ops.fp8_inputs = True
    check_candidates(ops, random_matrix(1536, 4096, coding), (1, 70, 1101), has_bias=False)


def test_block_scales_reach_torch_in_the_layout_that_it_demands(make_ops, monkeypatch):
    """torch has no such product on a CPU. The asserts are those of its CUDA code, and cuBLAS's multiple of 4."""
    if HAS_GPU:
        pytest.skip("a GPU runs the real call, in test_every_candidate_on_fp8_tensor_cores")

    def scaled_mm(a, b, scale_a, scale_b, out_dtype, real=torch._scaled_mm):
        shape = real(*(each.to("meta") for each in (a, b, scale_a, scale_b)), out_dtype=out_dtype).shape
        assert a.is_contiguous() and b.T.is_contiguous() and len(a) % 4 == 0
        for codes, scales in (a, scale_a), (b.T, scale_b.T):
            assert (scales.shape, scales.stride()) == ((len(codes), codes.shape[1] // 128), (1, len(codes)))
        out = (a.float() * scale_a.repeat_interleave(128, 1)) @ (b.float() * scale_b.repeat_interleave(128, 0))
        return out.view(shape).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    x, matrix, bias = torch.randn(5, 256).bfloat16(), random_matrix(32, 256, "fp8/128"), torch.randn(32).bfloat16()
    for architecture, cuda, rows in (89, "13.0", 32), (90, "12.6", 32), (90, "13.0", 24), (90, "12.9", 32):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        ops = make_ops(torch.bfloat16, architecture=architecture)
        ops.fp8_inputs = True
        weight = pack(ops, matrix.take_rows(torch.arange(rows)), bias[:rows])
        library = offered(ops, ops.linear, x, weight)[-1]
        assert (library.name == "scaled-mm") == (cuda == "12.9")
    assert_matches(forced(ops, library, ops.linear, x, weight), expected(x, matrix, bias, True).bfloat16())


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_self_check_passes_rounded_inputs_and_finds_a_wrong_kernel(make_ops, monkeypatch, deterministic):
    ops = make_ops(torch.float16, deterministic, architecture=89)
    ops.fp8_inputs = True
    matrix, specimens = random_matrix(16, 256, "fp8/128"), Specimens()
    specimens.add_matrix(pack(ops, matrix), matrix)

    def failures():
        found = set()
        for path, trial in trials(ops, Subject(specimens, 16, 1e-5, False, ("gelu", ()), 16)):
            try:
                if path.endswith("_linear"):
                    trial()
            except Disagreement:
                found.add(path)
        return found

    assert failures() == set()
    plant_triton(monkeypatch, "product", lambda out: out[-1].mul_(1.05), CODING="plain")
    assert failures() == {"fp8_linear"}
