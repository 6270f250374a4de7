"""Weights on their way to a GPU. Only a card has real pinned buffers, and copies that run behind the host."""

import pytest
import torch

from phalanx.kernels.uploads import upload
from tests.gpu.serving import REHEARSAL
from tests.kernels.test_stored_codes import LAYOUTS, both_forms

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (REHEARSAL or torch.cuda.is_available()), reason="needs an NVIDIA GPU"),
]
DEVICE = "cpu" if REHEARSAL else "cuda:0"


def test_a_matrix_larger_than_all_the_buffers_arrives_whole():
    matrix = torch.randn(5000, 4099, generator=torch.Generator().manual_seed(0))
    for source in matrix, matrix.T, matrix[:, 7:]:
        assert torch.equal(upload(source, DEVICE, torch.bfloat16).cpu(), source.bfloat16())


@pytest.mark.parametrize(("layout", "bits"), LAYOUTS)
def test_the_device_unpacks_stored_codes(layout, bits):
    packed, plain = both_forms(layout, bits)
    assert torch.equal(packed.codes_on(DEVICE).cpu(), plain.codes)
