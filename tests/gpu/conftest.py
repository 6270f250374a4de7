import pytest
import torch

from tests.gpu.serving import REHEARSAL, Model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    if not (REHEARSAL or torch.cuda.is_available()):
        pytest.skip("needs an NVIDIA GPU")
    return Model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def tell(capsys):
    """Puts a line in the summary of a bundle's stage at once, so that the line outlives a later failure or hang."""

    def tell(text):
        with capsys.disabled():
            print(f"\nResult: {text}", flush=True)

    return tell
