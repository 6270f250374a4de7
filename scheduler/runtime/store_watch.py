"""The scheduler's own connection to the KV store, which carries nothing but the fleet's generation.

It needs no shard, so a recall is written even if the group never serves again.
"""

import asyncio
import secrets
from collections.abc import Callable
from typing import NoReturn

from redis import ResponseError

from phalanx.host.threads import in_daemon_thread
from phalanx.net.store_connection import Command, StoreConnection, explain
from phalanx.scheduler.engine.store.generation import NOISE_BYTES, VALUE_BYTES, Generation

_INTERVAL_S = 0.5
_TIMEOUT_S = 3
_MOST_WRITES = 3
"""In one check. Another replica may write its own value in between."""


class StoreWatch:
    def __init__(
        self, url: str, generation: Generation, on_value: Callable[[bytes], None], on_problem: Callable[[str], None]
    ) -> None:
        self._connection = StoreConnection(url)
        self._generation, self._on_value, self._on_problem = generation, on_value, on_problem
        self._name = generation.name.encode()
        self._turn = asyncio.Lock()
        self._asking: asyncio.Future[object] | None = None
        """The last command. Its thread has the connection until it ends, even if its check has timed out."""

    async def run(self) -> NoReturn:
        try:
            while True:
                await self.check()
                await asyncio.sleep(_INTERVAL_S)
        finally:
            self.close()

    def close(self) -> None:
        # A thread that still waits for the store keeps the connection, and ends with the process.
        if not (self._asking and self._asking.cancel()):
            self._connection.close()

    async def finish(self) -> None:
        """Before the process exits, writes a recall that is still owed."""
        if self._generation.is_owed:
            await self.check()

    async def check(self) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_S), self._turn:
                value = await self._settle()
        except TimeoutError:
            self._on_problem(f"it did not answer within {_TIMEOUT_S} s")
        except Exception as error:
            self._on_problem(explain(error))
        else:
            if value:
                self._on_value(value)
            else:
                self._on_problem("it does not keep what is written to it")

    async def _settle(self) -> bytes | None:
        """Only a value that has been read counts, since the store may not keep one that it is given."""
        generation, writes = self._generation, 0
        while True:
            found = await self._ask(b"GETRANGE", self._name, 0, VALUE_BYTES)
            if isinstance(found, bytes) and generation.allows(found):
                return found
            if (writes := writes + 1) > _MOST_WRITES:
                return None
            # Of several replicas that find none, one wins and the rest read its value.
            options = (b"NX",) if found == b"" and writes == 1 else ()
            try:
                await self._ask(b"SET", self._name, generation.propose(secrets.token_bytes(NOISE_BYTES)), *options)
            except ResponseError:
                # A full store still deletes, and nobody uses a store that has no generation.
                await self._ask(b"DEL", self._name)
                raise

    async def _ask(self, *words: bytes | int) -> object:
        def ask() -> object:
            try:
                ((_, reply),) = self._connection.ask([Command(None, words)])
            # It is returned, because asyncio would log an error that nobody waits for any more.
            except Exception as error:
                return error
            return reply

        if self._asking:
            await asyncio.shield(self._asking)
        self._asking = in_daemon_thread(ask, "store-watch")
        if isinstance(reply := await asyncio.shield(self._asking), Exception):
            raise reply
        return reply
