"""The scheduler's own connection to a real Valkey."""

import asyncio

from phalanx.scheduler.config import StoreKeys
from phalanx.scheduler.engine.store.generation import Generation
from phalanx.scheduler.runtime import store_watch
from tests.valkey import Valkey, needs_valkey

pytestmark = needs_valkey


class Watcher:
    def __init__(self, url):
        self.generation, self.problems, self.recalls = Generation(StoreKeys(b"a", b"b", b"c")), [], []
        self.watch = store_watch.StoreWatch(url, self.generation, self._accept, self.problems.append)

    def _accept(self, value):
        if self.generation.accept(value):
            self.recalls.append(value)


async def _check(*watchers):
    """Returns the generations that they are left with."""
    await asyncio.gather(*(watcher.watch.check() for watcher in watchers))
    for watcher in watchers:
        await watcher.watch.close()
    return {watcher.generation.value for watcher in watchers}


def test_replicas_agree_on_a_generation_whatever_the_store_does(monkeypatch):
    monkeypatch.setattr(store_watch, "_TIMEOUT_S", 120)

    async def play(valkey):
        first, second = both = Watcher(valkey.url), Watcher(valkey.url)
        name, client = first.generation.name, valkey.client
        assert await _check(*both) == {client.get(name)}
        for spoil in (
            lambda: client.set(name, b"\1" * 10_000),
            lambda: client.delete(name) and client.hset(name, 1, 1),
        ):
            spoil()
            await _check(first)
            assert await _check(*both) == {client.get(name)}
        assert not (first.recalls or second.recalls)

        first.generation.recall()
        client.config_set("maxmemory", 1)
        assert await _check(first) == {b""} and not client.exists(name)
        assert "maxmemory" in first.problems[-1]
        client.config_set("maxmemory", 0)
        await first.watch.finish()
        await _check(*both)
        assert first.recalls == second.recalls == [client.get(name)]

        client.config_set("requirepass", "right")
        stranger = Watcher(valkey.url.replace("//", "//:hunter2@"))
        assert await _check(stranger) == {b""}
        assert stranger.problems == ["it refuses the password in --kv-store, or wants one"]
        valkey.kill()
        await _check(second)
        assert str(valkey.port) in second.problems[-1]

    with Valkey() as valkey:
        asyncio.run(play(valkey))
