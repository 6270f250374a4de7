import pytest
import torch
from torch.testing import assert_close

from phalanx.kernels.experts import SCORINGS, BiasedScoring
from phalanx.kernels.quantized import Quantized
from tests.kernels.cases import CODINGS, ROW_CODINGS, random_coded


@pytest.mark.parametrize("scoring", SCORINGS)
def test_routing_and_mixing_match_the_reference(float_ops, reference, scoring):
    for count, choices in ((1, 1), (7, 3), (40, 8)):
        # Coarse, so that there are ties.
        logits = (4 * torch.randn(30, count)).round() / 2
        logits[0], logits[1, -1] = torch.nan, torch.nan
        ours, theirs = float_ops.route(logits, choices, scoring), reference.route(logits, choices, scoring)
        for name, value in vars(theirs).items():
            assert_close(getattr(ours, name), value, equal_nan=True)
        x = torch.randn(30 * choices, 37)
        assert_close(float_ops.mix_experts(x, ours), reference.mix_experts(x, theirs), equal_nan=True)


@pytest.mark.parametrize(
    ("count", "choices", "groups", "kept"), [(1, 1, 1, 1), (7, 3, 1, 1), (7, 2, 7, 3), (40, 6, 4, 2), (6, 4, 3, 1)]
)
@pytest.mark.parametrize("renormalises", [False, True])
def test_biased_routing_matches_the_reference(float_ops, reference, count, choices, groups, kept, renormalises):
    logits = torch.randn(30, count)
    logits[0], logits[1, -1], logits[2], logits[3, 0] = torch.nan, torch.nan, 0, torch.inf
    # Coarse, so that the rows of equal logits have ties.
    scoring = BiasedScoring(torch.randint(3, (count,)) / 8, groups, kept, renormalises, 2.5)
    ours = float_ops.route_biased(logits, choices, scoring)
    for name, value in vars(reference.route_biased(logits, choices, scoring)).items():
        assert_close(getattr(ours, name), value)
    assert torch.equal(float_ops.route_biased(logits[-1:], choices, scoring).weights, ours.weights[-1:])


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (7, 37), (64, 128)])
def test_a_routers_product_is_not_rounded_and_has_the_same_bits_in_any_batch(ops, rows, columns):
    x, matrix = torch.randn(11, columns), torch.randn(rows, columns)
    whole = ops.float_linear(x, matrix)
    assert_close(whole, (x.double() @ matrix.double().T).float())
    assert torch.equal(torch.cat([ops.float_linear(part, matrix) for part in x.split([1, 0, 2, 8])]), whole)


@pytest.mark.parametrize("coding", [*CODINGS, *ROW_CODINGS])
def test_each_choice_gets_its_experts_product_with_the_same_bits_in_any_batch(ops, reference, rounds_inputs, coding):
    shares = [(random_coded(53, 96, coding), torch.randn(53).to(ops.dtype)) for _ in range(5)]
    shares = [(matrix.to(ops.dtype) if coding == "dense" else matrix, bias) for matrix, bias in shares]
    ours, theirs = (each.join_experts([each.pack_expert(*share) for share in shares]) for each in (ops, reference))
    logits = torch.randn(30, 5).index_fill(1, torch.tensor(3), -9)
    for x in (torch.randn(30, 96), torch.randn(60, 96)):
        routing, each = reference.route(logits, 2, "chosen"), len(x) // 30
        whole = ops.expert_linear(x, ours, routing)
        tolerance = 1e-5 if ops.dtype == torch.float32 else 2e-2 if rounds_inputs else 1e-3
        assert_close(whole, reference.expert_linear(x, theirs, routing), atol=tolerance, rtol=1e-5)
        for tokens in (1, 2, 7):
            part = ops.expert_linear(x[: tokens * each], ours, reference.route(logits[:tokens], 2, "chosen"))
            assert torch.equal(part, whole[: 2 * tokens])


@pytest.mark.parametrize(("bits", "values"), [(4, [0, 0.5, 1, 1.5, 2, 3, 4, 6]), (8, [0, 2**-9, 2**-8, 3 * 2**-9])])
def test_every_minifloat_is_read_back_exactly(float_ops, bits, values):
    codes = (torch.arange(256) % 2**bits).byte().view(8, 32)
    codes[codes & 127 == 127] = 0
    matrix = Quantized(codes, torch.zeros(8, 1, dtype=torch.uint8), torch.ones(8, 1), bits, 32, is_float=True)
    assert matrix.dense()[0, : len(values)].tolist() == values
    assert torch.equal(float_ops.linear(torch.eye(32), float_ops.pack_quantized(matrix)).T, matrix.dense())
