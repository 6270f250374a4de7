import asyncio
import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from phalanx.errors import ConfigError, InvalidRequestError, NotFoundError, UnavailableError
from phalanx.formats.peft import Adapter, AdapterModule
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler import loading
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.group import events
from phalanx.scheduler.group.weights.adapter_fit import list_matrices
from phalanx.scheduler.runtime.control import Control
from tests.simulation.world import MODEL

_QUERY = AdapterModule("model.layers.1.self_attn.q_proj", 1, 1, 4, 6, "float32", bytes(16), bytes(24))
_MODULES = {
    "good": _QUERY,
    "deeper": replace(_QUERY, name="model.layers.2.self_attn.q_proj"),
    "wider": replace(_QUERY, outputs=8),
}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(loading, "load_adapter", lambda name, path, *_: Adapter(name, path, (_MODULES[path],)))
    reported = [pb.Adaptable(name="model.layers.*.self_attn.q_proj", layers=[0, 1], inputs=4, outputs=6)]
    lifecycle = SimpleNamespace(
        is_stopping=False,
        has_served=True,
        model=MODEL,
        weights=SimpleNamespace(current=SimpleNamespace(source=None)),
        placement=SimpleNamespace(adaptable=list_matrices(reported)),
        sleeper=SimpleNamespace(level=0),
    )
    orders = []
    control = Control(ModelConfig("fake", lora_memory_bytes=80), lifecycle, orders.append, lambda: None)
    return control, lifecycle, orders


def test_an_adapter_must_fit_the_model_and_the_memory(server):
    control, *_ = server

    async def run():
        await control.load_adapter("a", "good")
        await control.load_adapter("b", "good")
        await control.load_adapter("b", "good", replace=True)
        for name, path, error, words in [
            ("c", "deeper", ConfigError, "layers.2.self_attn.q_proj, which this model lacks"),
            ("c", "wider", ConfigError, "8 outputs, and the model's has 4 and 6"),
            ("c", "good", ConfigError, "120 bytes; unload one"),
            ("a", "good", InvalidRequestError, "loaded already"),
        ]:
            with pytest.raises(error, match=words):
                await control.load_adapter(name, path)
        await control.unload_adapter("a")
        with pytest.raises(NotFoundError):
            await control.unload_adapter("a")

    asyncio.run(run())
    assert list(control.adapters) == ["b"]


def test_orders_take_turns_and_outlive_their_callers(server):
    control, lifecycle, orders = server

    async def settle():
        for _ in range(10):
            await asyncio.sleep(0)

    async def run():
        sleep = asyncio.create_task(control.sleep(2))
        wake = asyncio.create_task(control.wake_up(frozenset({"weights"})))
        await settle()
        sleep.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await sleep
        await settle()
        assert (orders, wake.done()) == ([events.FallAsleep(2)], False)
        lifecycle.sleeper.level = 2
        control.on_answer("")
        await wake
        assert len(orders) == 1, "one tag of two woke the server"
        wake = asyncio.create_task(control.wake_up(frozenset({"kv_cache"})))
        await settle()
        assert orders[1:] == [events.WakeUp()]
        control.on_exit()
        with pytest.raises(UnavailableError, match="stopping"):
            await wake

    asyncio.run(run())
