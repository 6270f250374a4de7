"""Limits on gRPC requests that are slow to arrive. gRPC would keep any number of them, of 32 MiB each, for ever."""

import asyncio
import functools
from collections import Counter
from typing import Any

import grpc

from phalanx.errors import DeadlineError, InvalidRequestError, OverloadedError
from phalanx.host.clock import Interruption

_PROMPT_S = 2
_MOST_SLOW = 16


class Arrivals:
    """The size of a message is not known until all of it has come, so slow ones are limited by number."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = max(timeout_s, _PROMPT_S)
        self._slow: Counter[str] = Counter()
        """By tenant."""

    async def read(self, context: grpc.aio.ServicerContext[Any, Any], tenant: str) -> Any:
        with Interruption(_PROMPT_S / 4, functools.partial(self._watch, tenant)):
            message = await context.read()
        if message is grpc.aio.EOF:
            raise InvalidRequestError("The call ended without a request.")
        return message

    async def _watch(self, tenant: str) -> Exception:
        # In parts, so that a pause of this process is not taken for the sender's.
        for _ in range(3):
            await asyncio.sleep(_PROMPT_S / 4)
        # A tenant always has one place, whatever the others hold.
        if (slow := self._slow.total()) >= _MOST_SLOW and self._slow[tenant]:
            return OverloadedError(f"{slow} other requests are taking over {_PROMPT_S} s to arrive; try later.")
        self._slow[tenant] += 1
        try:
            await asyncio.sleep(self._timeout_s - _PROMPT_S)
        finally:
            self._slow[tenant] -= 1
        return DeadlineError(f"The request did not arrive in {self._timeout_s:g} s.")
