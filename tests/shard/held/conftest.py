import gc
import secrets

import pytest
import torch

from tests.shard.test_held_sets import holding


@pytest.fixture
def key(monkeypatch):
    """The key of a holder that has no set yet."""
    # Each load collects, which takes long in a process that has imported transformers.
    monkeypatch.setattr(gc, "collect", lambda collect=gc.collect: collect(1))
    threads = torch.get_num_threads()
    with holding(key := secrets.token_bytes(16)):
        yield key
    torch.set_num_threads(threads)
