"""An update builds transformers' model beside the thread that serves."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from torch import nn

from phalanx.shard.models.foreign import load


def test_a_build_leaves_the_parameters_of_other_threads_alone(monkeypatch):
    def from_config(*_, **__):
        with ThreadPoolExecutor(1) as other:
            return nn.Sequential(nn.Linear(1, 1), other.submit(nn.Linear, 1, 1).result())

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_config", from_config)
    monkeypatch.setattr(load, "open_config", dict)
    network = load.build(SimpleNamespace(foreign_config=None), None)
    assert [layer.weight.is_meta for layer in network] == [True, False]
