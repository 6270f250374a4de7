"""The sampling kernel draws the very tokens that the reference does."""

import pytest
import torch

from tests.kernels.cases import make_sampling
from tests.kernels.cuda.compare import copy_to, reference

pytestmark = pytest.mark.gpu
INF, NAN = torch.inf, torch.nan
SETTINGS = [
    {"temperature": 0.0},
    {"temperature": 1e-5, "top_p": 0.9},
    {"temperature": 1.3},
    {"top_k": 1},
    {"top_k": 3, "temperature": 50.0},
    {"top_k": 10**6},
    {"top_p": 0.0},
    {"top_p": 0.6},
    {"min_p": 0.3},
    {"min_p": 1.0},
    {"top_k": 20, "top_p": 0.5, "min_p": 0.05, "temperature": 2.0},
]


@pytest.fixture
def ops(make_ops):
    return make_ops(torch.float16)


def draw(ops, logits, **settings):
    """Checks the tokens against the reference's, and returns them. The rows take every alignment in turn."""
    rows, vocabulary = logits.shape
    sampling = make_sampling(rows, **settings)
    padded = torch.full((rows, vocabulary + 1 + vocabulary % 2), 1e9, device=ops.device)
    strided = padded[:, -vocabulary:].copy_(logits)
    tokens = ops.sample(strided, copy_to(ops.device, sampling, offset=1)).tolist()
    assert tokens == reference(torch.float32).sample(logits, sampling).tolist()
    return tokens


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("vocabulary", [2, 5000])
def test_random_logits(ops, vocabulary, settings):
    draw(ops, 2 * torch.randn(6, vocabulary), seed=[0, 1, -1, 2**63 - 1, -(2**63), 77], **settings)


def test_a_large_vocabulary_with_settings_for_each_row(ops):
    draw(
        ops,
        3 * torch.randn(5, 151_936),
        temperature=[0.0, 1.0, 0.7, 2.0, 9.0],
        top_k=[0, 0, 50, 0, 100_000],
        top_p=[1.0, 1.0, 0.9, 0.95, 0.5],
        min_p=[0.0, 0.001, 0.0, 0.0, 0.0],
        position=[0, 1, 1000, 2**20, 2**31 - 1],
    )


@pytest.mark.parametrize("settings", [{"top_k": 3}, {"top_p": 0.4}], ids=str)
def test_the_cut_off_tells_neighbouring_floats_apart_and_keeps_ties(ops, settings):
    logits = torch.tensor([-0.25, 0.0, -0.25, -0.25, -0.25, -0.25])
    logits[[0, 5]] = torch.nextafter(logits[0], torch.tensor(-1.0))
    assert set(draw(ops, logits.expand(40, -1), **settings)) == {1, 2, 3, 4}


def test_top_p_stops_at_the_token_that_reaches_it(ops):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(30, -1)
    assert set(draw(ops, logits, top_p=0.699)) == {1, 3}
    assert set(draw(ops, logits, top_p=0.701)) == {1, 2, 3}


@pytest.mark.parametrize("settings", [{"temperature": 0.0}, {}, {"top_k": 3, "top_p": 0.9}], ids=str)
def test_logits_that_are_not_finite_or_not_distinct(ops, settings):
    rows = [
        [NAN, NAN, NAN, NAN],
        [-INF, -INF, -INF, -INF],
        [NAN, -INF, 1.0, NAN],
        [0.0, INF, NAN, INF],
        [-1.0, -0.0, 0.0, -0.0],
        [-3e38, 3e38, 0.0, 3e38],
        [-5.0, -5.0, -5.0, -5.0],
    ]
    draw(ops, torch.tensor(rows), **settings)


def test_logits_in_column_order(ops):
    logits = torch.randn(50, 3).to(ops.device).T
    tokens = ops.sample(logits, make_sampling(3, temperature=0.0, device=ops.device))
    assert tokens.tolist() == logits.argmax(1).tolist()
