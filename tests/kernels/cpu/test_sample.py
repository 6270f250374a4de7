import pytest
import torch

from tests.kernels.cases import make_sampling

SETTINGS = [
    {"temperature": 0.0},
    {"temperature": 1e-5},
    {"temperature": 0.7},
    {"temperature": 50.0, "seed": -1},
    {"top_k": 1},
    {"top_k": 5, "temperature": 9.0},
    {"top_k": 10**6},
    {"top_p": 0.0},
    {"top_p": 0.6, "temperature": 2.0},
    {"min_p": 0.3},
    {"min_p": 1.0},
    {"top_k": 40, "top_p": 0.8, "min_p": 0.05, "temperature": 3.0, "seed": 2**62 + 5},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("vocabulary", [1, 13, 3001])
def test_draws_the_reference_tokens(float_ops, reference, settings, vocabulary):
    logits = 3 * torch.randn(48, vocabulary + 5)
    logits[24:] = logits[24:].round()  # ties
    logits[::3][torch.rand(16, vocabulary + 5) < 0.5] = -torch.inf
    logits[::4][torch.rand(12, vocabulary + 5) < 0.2] = torch.nan
    logits = logits[:, 2 : 2 + vocabulary]
    sampling = make_sampling(48, **settings)
    assert torch.equal(float_ops.sample(logits, sampling), reference.sample(logits, sampling))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_rows_without_a_distribution(float_ops, reference, settings):
    logits = torch.randn(6, 21)
    logits[0], logits[1], logits[2, [7, 19]] = torch.nan, -torch.inf, torch.inf
    logits[3], logits[4, :20] = torch.tensor([-0.0, 0.0, 0.0] * 7), torch.nan
    logits[5, 3], logits[5, 4] = 3e38, -3e38
    sampling = make_sampling(6, **settings)
    assert torch.equal(float_ops.sample(logits, sampling), reference.sample(logits, sampling))


def test_each_row_has_its_own_settings(float_ops, reference):
    logits = torch.randn(4, 49152)
    sampling = make_sampling(
        4, [0.0, 1.0, 0.5, 2.0], [0, 0, 50, 0], [1.0, 1.0, 1.0, 0.9], seed=[1, 2, 3, 4], position=[0, 2**31 - 1, 7, 7]
    )
    assert torch.equal(float_ops.sample(logits, sampling), reference.sample(logits, sampling))


@pytest.mark.parametrize("vocabulary", [5, 3001])
def test_a_bound_call_samples_and_finds_the_largest_logits(float_ops, reference, vocabulary):
    logits, largest = torch.zeros(6, vocabulary + 3)[:, :vocabulary], torch.zeros(6)
    logits.normal_().sub_(10)
    logits[0, -1] = logits[1, 0] = torch.nan
    logits[2], logits[3, 2], logits[4, 1] = -torch.inf, -torch.inf, torch.inf
    sample = float_ops.bind_sample(logits, sampling := make_sampling(6, temperature=0.8), largest)
    assert torch.equal(sample(), reference.sample(logits, sampling))
    torch.testing.assert_close(largest, logits.amax(1), rtol=0, atol=0, equal_nan=True)
