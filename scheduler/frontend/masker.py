"""Gives the engine a mask for each token of one guided request."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from phalanx.scheduler.request import Request
from phalanx.scheduler.runtime.door import Door
from phalanx.scheduler.text.grammars.masks import Guiding
from phalanx.scheduler.text.grammars.thought_limit import ThoughtLimit


class Masker:
    def __init__(self, door: Door, request: Request, guide: Guiding) -> None:
        self._door, self._request, self._guide = door, request, guide
        self._tokens = asyncio.Queue[int]()
        self._task: asyncio.Task[None] | None = None

    def start(self, fail: Callable[[Exception], None]) -> None:
        """Call this once the request has been submitted."""
        self._task = asyncio.create_task(self._follow(fail))

    def add(self, token_ids: Sequence[int]) -> None:
        for token_id in token_ids if self._task else ():
            self._tokens.put_nowait(token_id)

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def _follow(self, fail: Callable[[Exception], None]) -> None:
        door, request, guide, tokens = self._door, self._request, self._guide, self._tokens
        with contextlib.closing(guide):
            try:
                new, unmasked = list(request.resumed), request.sampling.unmasked_tokens or 0
                while True:
                    mask, unmasked = await guide.advance(new, door.guesses(request)), unmasked - len(new)
                    if isinstance(guide, ThoughtLimit) and guide.is_over:
                        self._task = None
                        return door.end_masks(request)
                    # Until its first mask is due the sequence runs ahead, and would take this one for a later token's.
                    if unmasked <= 0:
                        door.set_mask(request, mask)
                    new = [await tokens.get(), *(tokens.get_nowait() for _ in range(tokens.qsize()))]
            except Exception as error:
                fail(error)
