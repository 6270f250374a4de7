"""The kernels that only some families use: those of experts, minifloats, other gates and softened attention."""

import pytest
import torch
from torch.testing import assert_close

from phalanx.kernels.experts import SCORINGS, BiasedScoring
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from tests.kernels.cases import CODINGS, random_coded
from tests.kernels.cuda.compare import copy_to, reference
from tests.shard.models.cases import save_case
from tests.shard.stand_ins import greedy_step, self_check

pytestmark = pytest.mark.gpu
EXACT = reference(torch.float32)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_routing_matches_the_reference(make_ops, scoring):
    ops = make_ops(torch.float16)
    for count, choices in ((1, 1), (7, 3), (130, 8)):
        logits = ((4 * torch.randn(5, count)).round() / 2).half()
        logits[0], logits[1, -1] = torch.nan, torch.nan
        ours = ops.route(logits.to(ops.device), choices, scoring)
        for name, value in vars(EXACT.route(logits, choices, scoring)).items():
            assert_close(getattr(ours, name).cpu(), value, equal_nan=True)


@pytest.mark.parametrize(
    ("count", "choices", "groups", "kept"),
    [(1, 1, 1, 1), (7, 3, 7, 4), (130, 22, 1, 1), (256, 8, 8, 4), (120, 5, 40, 3)],
)
def test_biased_routing_matches_the_reference(make_ops, count, choices, groups, kept):
    """With no bias, the few distinct logits make ties between experts and between groups."""
    ops, logits = make_ops(torch.float16), torch.randn(6, count).round().clamp(0, 2)
    logits[0], logits[1, -1], logits[2, 0] = torch.nan, torch.nan, torch.inf
    for bias, renormalises in (torch.zeros(count), True), (torch.randn(count), False):
        scoring = BiasedScoring(bias, groups, kept, renormalises, 2.5)
        ours = ops.route_biased(logits.to(ops.device), choices, copy_to(ops.device, scoring))
        for name, value in vars(EXACT.route_biased(logits, choices, scoring)).items():
            assert_close(getattr(ours, name).cpu(), value)


@pytest.mark.parametrize(
    ("dtype", "rows", "columns", "offset"),
    [(torch.bfloat16, 18, 1320, 0), (torch.float16, 3, 67, 0), (torch.float32, 5, 64, 1)],
    ids=str,
)
def test_float_linear_keeps_float32_and_gives_the_same_bits_in_any_batch(make_ops, dtype, rows, columns, offset):
    ops, x, matrix = make_ops(dtype), torch.randn(11, columns).to(dtype), torch.randn(rows, columns) / columns**0.5

    def product(x):
        return ops.float_linear(copy_to(ops.device, x, offset), copy_to(ops.device, matrix)).cpu()

    whole = product(x)
    assert_close(whole, EXACT.float_linear(x, matrix))
    assert torch.equal(product(x[5:6]), whole[5:6])


@pytest.mark.parametrize(("dtype", "coding"), [(torch.float32, "dense"), *((torch.float16, each) for each in CODINGS)])
def test_each_choice_gets_its_experts_product_with_the_same_bits_in_any_batch(make_ops, dtype, coding):
    ops, columns = make_ops(dtype), 70 if coding == "dense" else 96
    shares = [(random_coded(69, columns, coding), torch.randn(69).half()) for _ in range(3)]
    ours, theirs = (each.pack_experts(shares, 3) for each in (ops, EXACT))
    logits, x = torch.randn(36, 3).index_fill(1, torch.tensor(1), -9), torch.randn(36, columns).to(dtype)

    def first(tokens):
        routing = copy_to(ops.device, EXACT.route(logits[:tokens], 2, "chosen"))
        return ops.expert_linear(x[:tokens].to(ops.device), ours, routing).cpu()

    whole, expected = first(36), EXACT.expert_linear(x.float(), theirs, EXACT.route(logits, 2, "chosen"))
    assert_close(whole.float(), expected, atol=4e-3, rtol=2e-3)
    assert torch.equal(first(1), whole[:2])
    if coding.startswith("float"):
        alone = ops.linear(x.to(ops.device), ops.pack_quantized(*shares[0])).cpu()
        assert_close(alone.float(), EXACT.linear(x.float(), theirs.weights[0]), atol=4e-3, rtol=2e-3)


def test_mxfp4_experts_take_their_size_on_disk_in_one_allocation_for_each_part(make_ops):
    experts = make_ops(torch.float16).pack_experts(((random_coded(64, 256, "float4"), None) for _ in range(5)), 5)
    parts = [part for weight in experts.weights for part in vars(weight).values() if isinstance(part, torch.Tensor)]
    sizes = {part.untyped_storage().data_ptr(): part.untyped_storage().nbytes() for part in parts}
    assert sorted(sizes.values()) == [5 * 64 * 256 // 32, 5 * 64 * 256 // 2]


@pytest.mark.parametrize("case", ["gpt_oss", "gemma2", "olmo2"])
def test_a_family_passes_its_self_check_and_gives_transformers_logprobs(make_ops, tmp_path, case):
    shape = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    model, _ = save_case(tmp_path, case, num_hidden_layers=1, intermediate_size=24, **shape)
    runner, failed = self_check(tmp_path, make_ops(torch.float32), enforce_eager=True)
    assert failed == {}
    runner.join(Group(), 2, pb.GraphChecks())
    tokens = [3, 9, 27, 81]
    for step in (greedy_step([tokens[:]], [4], [[0]]), greedy_step([[-1]], [5], [[0]])):
        response = runner.launch(step).wait()
        expected = model(torch.tensor([tokens])).logits[0, -1, :257].log_softmax(-1).max(0)
        assert (response.token_ids, response.logprobs[0].logprob) == (
            [expected.indices],
            pytest.approx(expected.values.item(), abs=1e-4),
        )
        tokens += response.token_ids
