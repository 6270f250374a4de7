import importlib.metadata
import os

import pytest
import torch

from phalanx.bench.deployment import Deployment, restore_signals_for_children
from phalanx.bench.faults.injection import FaultyDeployment
from tests.commands import Shards
from tests.models import save_tiny_llama

pytest_plugins = ["tests.skips"]

# Or each of the hundreds of processes that the tests start would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A standby would import torch once more for each of them. Tests that need one ask for it.
os.environ["PHALANX_STANDBY"] = "0"
# tiktoken would download its vocabulary, of which this package has a copy.
for package in importlib.metadata.distributions(name="llama-index-core"):
    os.environ["TIKTOKEN_CACHE_DIR"] = str(package.locate_file("llama_index/core/_static/tiktoken_cache"))
# OpenMP's threads spin for each other, which costs many times the work itself when other tests hold the cores.
torch.set_num_threads(1)
restore_signals_for_children()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_llama(folder)
    return folder


@pytest.fixture(scope="session")
def shards():
    with Deployment() as deployment:
        yield Shards(deployment)


@pytest.fixture
def deployment():
    with FaultyDeployment() as deployment:
        deployment.environment["PHALANX_DEVICE"] = "cpu"
        yield deployment


@pytest.fixture(scope="module")
def faulty():
    with FaultyDeployment() as deployment:
        yield deployment
