from pathlib import Path

import pytest
import torch

from tests.gpu.serving import REHEARSAL, Model


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A rehearsal only proves a test's own code, for which its first case is enough. A GPU runs every case."""
    seen = set()
    for item in items if REHEARSAL else ():
        if item.path.parent == Path(__file__).parent and item.get_closest_marker("gpu"):
            if item.function in seen:
                item.add_marker(pytest.mark.large)
            seen.add(item.function)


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
