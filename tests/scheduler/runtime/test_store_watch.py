"""The scheduler's own connection to a real Valkey."""

import asyncio
import contextlib

import pytest

from phalanx.net import store_connection
from phalanx.scheduler.config import StoreKeys
from phalanx.scheduler.engine.store.generation import Generation
from phalanx.scheduler.runtime import store_watch
from tests.valkey import Valkey, needs_valkey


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
        watcher.watch.close()
    return {watcher.generation.value for watcher in watchers}


@needs_valkey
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
        assert second.problems == ["Connection refused"]

    with Valkey() as valkey:
        asyncio.run(play(valkey))


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (b"*4000000000\r\n", "it does not answer as Valkey or Redis does"),
        (b"$500000000\r\n", "it does not answer as Valkey or Redis does"),
        (b"-ERR unknown command, with 'hunter2'\r\n", "it refused a command, with a ResponseError"),
        (b"$0\r\n\r\n", "it does not keep what is written to it"),
    ],
)
def test_a_lying_store_gets_neither_the_schedulers_memory_nor_its_log(reply, problem, monkeypatch):
    monkeypatch.setattr(store_watch, "_TIMEOUT_S", 120)
    monkeypatch.setattr(store_connection, "SILENCE_S", 120)

    async def answer(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while line := await reader.readline():
                words = [await _read_word(reader) for _ in range(int(line[1:]))]
                writer.write(reply if words[0] == b"GETRANGE" else b"+OK\r\n")

    async def play():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            watcher = Watcher(f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}")
            assert (await _check(watcher), watcher.problems) == ({b""}, [problem])

    asyncio.run(play())


async def _read_word(reader):
    return (await reader.readexactly(int((await reader.readline())[1:]) + 2))[:-2]
