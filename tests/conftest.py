import pytest

from phalanx.bench.faults.injection import FaultyDeployment
from tests.models import save_tiny_llama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_llama(folder)
    return folder


@pytest.fixture
def deployment():
    with FaultyDeployment() as deployment:
        deployment.environment["PHALANX_DEVICE"] = "cpu"
        yield deployment
