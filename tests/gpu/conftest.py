import pytest
import torch

from tests.gpu.serving import REHEARSAL, Model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    if not (REHEARSAL or torch.cuda.is_available()):
        pytest.skip("needs an NVIDIA GPU")
    return Model(tmp_path_factory.mktemp("model"))
