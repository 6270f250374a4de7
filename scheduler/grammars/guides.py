"""Follows each constrained sequence through its grammar."""

import asyncio
import contextlib
import functools
import itertools
import json
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from phalanx.errors import InvalidRequestError, UnavailableError
from phalanx.logs import log
from phalanx.scheduler.grammars import wire
from phalanx.scheduler.grammars.process import GrammarProcess, ProcessLostError
from phalanx.scheduler.request import Constraint, Limits
from phalanx.scheduler.text import Text

_LONGEST_REASON = 400


class Mask(NamedTuple):
    bits: bytes
    was_slow: bool


class Grammars:
    """One process serves all guides, from the first that needs it. It holds nothing that cannot be replayed."""

    def __init__(self, text: Text, limits: Limits) -> None:
        self.ids = itertools.count(1)
        self._text = text
        self._limits = limits
        self._shared: GrammarProcess | None = None
        self._one_suspect = asyncio.Lock()

    def shared(self) -> GrammarProcess:
        if not self._shared or self._shared.is_lost:
            self._shared = self._new_process()
        return self._shared

    @contextlib.asynccontextmanager
    async def private(self) -> AsyncIterator[GrammarProcess]:
        async with self._one_suspect:
            process = self._new_process()
            try:
                yield process
            finally:
                await process.close()

    async def close(self) -> None:
        if self._shared:
            await self._shared.close()

    def _new_process(self) -> GrammarProcess:
        if not self._limits.eos_token_ids:
            raise InvalidRequestError("This model has no end token, which structured output needs.")
        try:
            return GrammarProcess(self._start)
        except OSError as error:
            raise UnavailableError(f"Cannot start the process that runs grammars: {error}.") from None

    @functools.cached_property
    def _start(self) -> bytes:
        limits = self._limits
        start = {"vocab_size": limits.vocab_size, "eos_token_ids": sorted(limits.eos_token_ids)}
        return json.dumps({**start, "tokenizer": self._text.tokenizer.to_str()}).encode()


class Guide:
    def __init__(self, grammars: Grammars, constraint: Constraint) -> None:
        self._grammars = grammars
        self._constraint = constraint
        self._id = next(grammars.ids)
        self._process: GrammarProcess | None = None
        self._token_ids: list[int] = []
        self._slow = False

    async def advance(self, token_ids: Sequence[int]) -> Mask:
        """What may follow these new tokens. The first call compiles the grammar."""
        self._token_ids += token_ids
        # Crashes come from compiling, as a rule. So a grammar that has compiled is given a second chance.
        for _ in range(2 if self._process else 1):
            try:
                return await self._ask(self._grammars.shared(), token_ids)
            except ProcessLostError as error:
                log.debug("Lost the grammar process", reason=str(error))
        try:
            async with self._grammars.private() as process:
                return await self._ask(process, token_ids)
        except ProcessLostError as error:
            raise self._refusal(f"it is too complex, and {error}") from None

    def close(self) -> None:
        if self._process:
            self._process.forget(self._id)

    async def _ask(self, process: GrammarProcess, token_ids: Sequence[int]) -> Mask:
        job = {"constraint": None, "token_ids": token_ids, "slow": self._slow}
        if process is not self._process:
            job.update(constraint=(self._constraint.kind, self._constraint.text), token_ids=self._token_ids)  # type: ignore[arg-type]
            self._process = process
        kind, payload = await process.advance(self._id, job)
        if kind == wire.ERROR:
            raise self._refusal(" ".join(payload.decode()[:_LONGEST_REASON].split()))
        self._slow = kind == wire.SLOW_MASK
        return Mask(payload, self._slow)

    def _refusal(self, reason: str) -> InvalidRequestError:
        name = {"json_schema": "JSON schema", "lark": "tools' parameters"}.get(kind := self._constraint.kind, kind)
        return InvalidRequestError(f"Cannot enforce the {name}: {reason.rstrip('.')}.")
