"""Follows each constrained sequence through its grammar."""

import asyncio
import contextlib
import copy
import functools
import itertools
import json
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from phalanx.errors import InvalidRequestError, OverloadedError, PhalanxError, UnavailableError
from phalanx.host.logs import log
from phalanx.scheduler.request import Limits
from phalanx.scheduler.sampling import Constraint
from phalanx.scheduler.text.grammars import wire
from phalanx.scheduler.text.grammars.process import BystanderError, GrammarProcess, ProcessLostError
from phalanx.scheduler.text.tokenizer import Tokenizer

_LONGEST_REASON = 400
_MAX_IDLE, _MAX_IDLE_CHARACTERS = 64, 4 << 20
_MAX_TRIAL_WAIT_S = 5
_MAX_INTERRUPTIONS = 4
_BUSY = "The server is busy with grammars that take too much time or memory; try later."


class Mask(NamedTuple):
    bits: bytes
    """Empty if every token is allowed."""
    was_slow: bool
    after_guesses: Sequence[tuple[int, bytes]] = ()
    """The guesses that the grammar allows in turn, as far as there was time, each with the mask that follows it."""


@dataclass(eq=False)
class _Grammar:
    """What the guides of equal constraints share, within one scope."""

    id: int
    scope: bytes
    constraint: Constraint
    guides: int = 0
    opening: asyncio.Task[Mask | PhalanxError] | None = None
    """The first mask, or the refusal. With it, a completion costs a process nothing until it has a token."""
    is_suspect: bool = False


class Grammars:
    """One process serves all guides, from the first that needs it. It holds nothing that cannot be replayed.

    When a grammar brings that process down, the guides that were under way move to a sheltered one, which takes no
    new grammars. So a stream of bad grammars interrupts a completion once.
    """

    def __init__(self, tokenizer: Tokenizer, limits: Limits) -> None:
        self.ids = itertools.count(1)
        self.mask_bytes = 4 * -(-limits.vocab_size // 32)
        self._tokenizer = tokenizer
        self._limits = limits
        self._shared: dict[bool, GrammarProcess] = {}
        self._one_suspect = asyncio.Lock()
        self._known: dict[tuple[bytes, Constraint], _Grammar] = {}
        """By the scope of the prefix cache too: a quick compilation would show that another tenant sent the same."""
        self._idle: dict[_Grammar, int] = {}
        """The length of each that has no guide, oldest first. Callers tend to bring the same again."""

    def hold(self, scope: bytes, constraint: Constraint) -> _Grammar:
        grammar = self._known.setdefault((scope, constraint), _Grammar(next(self.ids), scope, constraint))
        grammar.guides += 1
        self._idle.pop(grammar, None)
        return grammar

    def release(self, grammar: _Grammar) -> None:
        grammar.guides -= 1
        if grammar.guides:
            return
        if grammar.opening and grammar.opening.cancel():
            grammar.opening = None
        self._idle[grammar] = len(grammar.constraint.text)
        while len(self._idle) > _MAX_IDLE or sum(self._idle.values()) > _MAX_IDLE_CHARACTERS:
            oldest = next(iter(self._idle))
            del self._idle[oldest], self._known[oldest.scope, oldest.constraint]
            for process in self._shared.values():
                process.forget(oldest.id)

    def shared(self, sheltered: bool) -> GrammarProcess:
        if sheltered not in self._shared or self._shared[sheltered].is_lost:
            self._shared[sheltered] = self._new_process()
        return self._shared[sheltered]

    @contextlib.asynccontextmanager
    async def private(self) -> AsyncIterator[GrammarProcess]:
        try:
            async with asyncio.timeout(_MAX_TRIAL_WAIT_S):
                await self._one_suspect.acquire()
        except TimeoutError:
            raise OverloadedError(_BUSY) from None
        try:
            async with contextlib.aclosing(self._new_process()) as process:
                yield process
        finally:
            self._one_suspect.release()

    async def close(self) -> None:
        for process in list(self._shared.values()):
            await process.aclose()

    def _new_process(self) -> GrammarProcess:
        if not self._limits.eos_token_ids:
            raise InvalidRequestError("This model has no end token, which structured output needs.", "constraint")
        try:
            return GrammarProcess(self._start)
        except OSError as error:
            raise UnavailableError(f"Cannot start the process that runs grammars: {error}.") from None

    @functools.cached_property
    def _start(self) -> bytes:
        limits = self._limits
        line = json.dumps({"vocab_size": limits.vocab_size, "eos_token_ids": sorted(limits.eos_token_ids)})
        return f"{line}\n{self._tokenizer.backend.to_str()}".encode()


class Guide:
    def __init__(self, grammars: Grammars, constraint: Constraint, scope: bytes = b"") -> None:
        self._grammars = grammars
        self._constraint, self._scope = constraint, scope
        self._grammar: _Grammar | None = None
        """Held from the first `advance`: a guide whose task is cancelled before it starts is never closed."""
        self._id = next(grammars.ids)
        self._process: GrammarProcess | None = None
        self._token_ids: list[int | str] = []
        self._guesses: list[int] = []
        self._is_under_way = self._is_sheltered = False

    async def advance(self, token_ids: Sequence[int | str], guesses: Sequence[int] = ()) -> Mask:
        """What may follow these new tokens, or text in their place. The first call for a constraint compiles it."""
        grammar = self._grammar = self._grammar or self._grammars.hold(self._scope, self._constraint)
        self._token_ids += token_ids
        self._guesses = list(guesses)
        if self._token_ids:
            outcome: Mask | PhalanxError = await self._follow(grammar, token_ids)
        else:
            if not grammar.opening:
                grammar.opening = asyncio.create_task(Guide(self._grammars, self._constraint)._open(grammar))
            outcome = await asyncio.shield(grammar.opening)
        if isinstance(outcome, PhalanxError):
            raise copy.copy(outcome)
        self._is_under_way = True
        return outcome

    def close(self) -> None:
        self._leave_process()
        if self._grammar:
            self._grammars.release(self._grammar)
            self._grammar = None

    async def _open(self, grammar: _Grammar) -> Mask | PhalanxError:
        try:
            return await self._follow(grammar, [])
        except PhalanxError as error:
            # Only a verdict on the grammar itself is kept.
            if not isinstance(error, InvalidRequestError):
                grammar.opening = None
            return copy.copy(error)
        finally:
            self.close()

    async def _follow(self, grammar: _Grammar, token_ids: Sequence[int | str]) -> Mask:
        # Crashes come from compiling, as a rule. So a grammar that has compiled is given a second chance.
        chances, interruptions = 2 if self._is_under_way else 1, 0
        while chances:
            if self._process and self._process.is_lost:
                self._is_sheltered = self._is_under_way and not grammar.is_suspect
            try:
                return await self._ask(self._grammars.shared(self._is_sheltered), grammar, token_ids)
            except BystanderError:
                if (interruptions := interruptions + 1) == _MAX_INTERRUPTIONS:
                    raise OverloadedError(_BUSY) from None
            except ProcessLostError as error:
                log.debug("Lost the grammar process", reason=str(error))
                chances -= 1
                if self._process and self._process.has_overrun:
                    chances, grammar.is_suspect = 0, True
        try:
            async with self._grammars.private() as process:
                return await self._ask(process, grammar, token_ids)
        except ProcessLostError as error:
            raise self._refusal(f"it is too complex, and {error}") from None

    async def _ask(self, process: GrammarProcess, grammar: _Grammar, token_ids: Sequence[int | str]) -> Mask:
        if process is not self._process:
            self._leave_process()
            process.define(grammar.id, grammar.constraint)
            self._process, token_ids = process, self._token_ids
        kind, payload = await process.advance(self._id, grammar.id, token_ids, self._guesses)
        if kind == wire.ERROR:
            grammar.is_suspect |= process.has_overrun
            raise self._refusal(" ".join(payload.decode()[:_LONGEST_REASON].split()))
        size = self._grammars.mask_bytes
        bits, *later = (payload[start : start + size] for start in range(0, len(payload), size))
        return Mask(bits, kind == wire.SLOW_MASK, list(zip(self._guesses, later, strict=False)))

    def _leave_process(self) -> None:
        if self._process:
            self._process.close_guide(self._id)
            self._process = None

    def _refusal(self, reason: str) -> InvalidRequestError:
        name, field = self._constraint.called
        return InvalidRequestError(f"Cannot enforce the {name}: {reason.rstrip('.')}.", field)
