"""Limits on gRPC requests that are slow to arrive. gRPC would keep any number of them, of 32 MiB each, for ever."""

import asyncio
from collections import Counter
from typing import Any

import grpc

from phalanx.errors import DeadlineError, InvalidRequestError, OverloadedError

_PROMPT_S = 2
_MOST_SLOW = 16


class Arrivals:
    """The size of a message is not known until all of it has come, so slow ones are limited by number."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = max(timeout_s, _PROMPT_S)
        self._slow: Counter[str] = Counter()
        """By tenant."""

    async def read(self, context: grpc.aio.ServicerContext[Any, Any], tenant: str) -> Any:
        reading = asyncio.ensure_future(context.read())
        try:
            # In parts, so that a pause of this process is not taken for the sender's.
            for _ in range(4):
                if (await asyncio.wait([reading], timeout=_PROMPT_S / 4))[0]:
                    break
            else:
                await self._wait_for_slow(reading, tenant)
        finally:
            reading.cancel()
        if (message := reading.result()) is grpc.aio.EOF:
            raise InvalidRequestError("The call ended without a request.")
        return message

    async def _wait_for_slow(self, reading: asyncio.Future[Any], tenant: str) -> None:
        # A tenant always has one place, whatever the others hold.
        if (slow := self._slow.total()) >= _MOST_SLOW and self._slow[tenant]:
            raise OverloadedError(f"{slow} other requests are taking over {_PROMPT_S} s to arrive; try later.")
        self._slow[tenant] += 1
        try:
            await asyncio.wait([reading], timeout=self._timeout_s - _PROMPT_S)
        finally:
            self._slow[tenant] -= 1
        if not reading.done():
            raise DeadlineError(f"The request did not arrive in {self._timeout_s:g} s.")
