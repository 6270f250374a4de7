"""The scheduler's own connection to the KV store, which carries nothing but the fleet's generation.

It needs no shard, so a recall is written even if the group never serves again.
"""

import asyncio
import secrets
from collections.abc import Callable
from typing import NoReturn

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, RedisError, ResponseError

from phalanx.scheduler.engine.store.generation import NOISE_BYTES, Generation

_INTERVAL_S = 0.5
_TIMEOUT_S = 3
_LONGEST_VALUE = 64


class StoreWatch:
    def __init__(
        self, url: str, generation: Generation, on_value: Callable[[bytes], None], on_problem: Callable[[str], None]
    ) -> None:
        self._client = Redis.from_url(url, retry=Retry(NoBackoff(), 0))
        self._generation, self._on_value, self._on_problem = generation, on_value, on_problem

    async def run(self) -> NoReturn:
        try:
            while True:
                await self.check()
                await asyncio.sleep(_INTERVAL_S)
        finally:
            await self.close()

    async def close(self) -> None:
        await self._client.connection_pool.disconnect()

    async def finish(self) -> None:
        """Before the process exits, writes a recall that is still owed."""
        if self._generation.is_owed:
            await self.check()

    async def check(self) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                value = await self._settle()
        except TimeoutError:
            self._on_problem(f"it did not answer within {_TIMEOUT_S} s")
        except AuthenticationError:
            self._on_problem("it refuses the password in --kv-store, or wants one")
        except RedisError as error:
            self._on_problem(_without_password(self._client, str(error))[:200])
        # What is not Valkey or Redis can make the client raise anything.
        except Exception as error:
            self._on_problem(f"its answer could not be read ({type(error).__name__})")
        else:
            self._on_value(value)

    async def _settle(self) -> bytes:
        client, name, has_tried = self._client, self._generation.name, False
        while True:
            try:
                found = await client.getrange(name, 0, _LONGEST_VALUE)
            except ResponseError as error:
                if not str(error).startswith("WRONGTYPE"):
                    raise
                found = b"not a string"
            if not (value := self._generation.propose(found, secrets.token_bytes(NOISE_BYTES))):
                return bytes(found)
            try:
                # Of several replicas that find none, one wins and the rest read its value.
                if await client.set(name, value, nx=not found and not has_tried):
                    return value
                has_tried = True
            except ResponseError:
                # A full store still deletes, and nobody uses a store that has no generation.
                await client.delete(name)
                raise


def _without_password(client: Redis, text: str) -> str:
    """A server may quote a command that it does not know."""
    password = client.get_connection_kwargs().get("password")
    return text.replace(password, "...") if password else text
