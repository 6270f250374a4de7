"""The grammar process: tokens in, masks out."""

import contextlib
import functools
import json
import operator
import os
import socket
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from llguidance import LLMatcher, LLParserLimits

from phalanx.host.frames import frame, read_frames
from phalanx.host.processes import bind_to_parent
from phalanx.scheduler.text.grammars import wire
from phalanx.scheduler.text.grammars.budget import GrammarBudget
from phalanx.scheduler.text.grammars.sources import explain, source
from phalanx.scheduler.text.grammars.vocabulary import Vocabulary

_SLOW_S = 0.005
_STACK_BYTES = 256 << 20
"""llguidance recurses along a chain of rules or $refs."""
_THREADS, _THREADS_PER_GRAMMAR = 256, 4


@dataclass
class _Grammar:
    """It has a queue and threads of its own, so that the kernel shares the cores out among grammars."""

    id: int
    alternatives: list[tuple[str, str]]
    """The kind and text of each constraint that the output may match."""
    compiled: list[LLMatcher] = field(default_factory=list)
    compiling: threading.Lock = field(default_factory=threading.Lock)
    jobs: deque[tuple[int, list[int | str], list[int]]] = field(default_factory=deque)
    threads: int = 0


class Matchers:
    def __init__(self, connection: socket.socket, serialized: str, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._connection = connection
        self._problem = ""
        try:
            self._vocabulary = Vocabulary(serialized, vocab_size, eos_token_ids)
        except ValueError as error:
            self._problem = f"llguidance cannot use this model's tokenizer ({error})"
        self._grammars: dict[int, _Grammar] = {}
        self._guides: dict[int, list[LLMatcher]] = {}
        """A matcher for each alternative that the output so far has not ruled out."""
        self._sending, self._queueing = threading.Lock(), threading.Lock()
        self._pool = ThreadPoolExecutor(_THREADS)
        self._budget = GrammarBudget()
        threading.Thread(target=self._end_at_overrun, daemon=True).start()

    def define(self, grammar: int, text: str, kind: str, or_calls: str) -> None:
        self._grammars[grammar] = _Grammar(grammar, [(kind, text), *([("tools", or_calls)] if or_calls else [])])

    def forget(self, grammar: int) -> None:
        del self._grammars[grammar]

    def advance(self, guide: int, grammar_id: int, output: list[int | str], guesses: list[int]) -> None:
        self._guides.setdefault(guide, [])
        grammar = self._grammars[grammar_id]
        with self._queueing:
            grammar.jobs.append((guide, output, guesses))
            if grammar.threads < _THREADS_PER_GRAMMAR:
                grammar.threads += 1
                self._pool.submit(self._work, grammar)

    def close(self, guide: int) -> None:
        with self._sending:
            self._guides.pop(guide, None)

    def _work(self, grammar: _Grammar) -> None:
        while True:
            with self._queueing:
                if not grammar.jobs:
                    grammar.threads -= 1
                    return
                job = grammar.jobs.popleft()
            self._answer(grammar, *job)

    def _answer(self, grammar: _Grammar, guide: int, output: list[int | str], guesses: list[int]) -> None:
        if (matchers := self._guides.get(guide)) is None:
            return
        try:
            with self._budget.charging(guide, grammar.id):
                is_opening, matchers = not (matchers or output), matchers or self._copies(grammar)
                started = time.thread_time()
                matchers = _after(matchers, self._vocabulary.token_ids(output))
                payload = self._mask(matchers)
                kind = wire.SLOW_MASK if time.thread_time() - started > _SLOW_S else wire.MASK
                if is_opening and kind == wire.SLOW_MASK:
                    # A lexer that has run out of room in forced text says so only at the next token.
                    for matcher in matchers:
                        _after([matcher.deep_copy()], matcher.compute_ff_tokens()[:1])
                if guesses and kind == wire.MASK:
                    payload += self._guess_masks(matchers, guesses, started + _SLOW_S)
        except BaseException as error:
            # A panic in Rust is no Exception.
            kind, payload = wire.ERROR, explain(error).encode(errors="replace")
        with self._sending, contextlib.suppress(OSError):
            if guide in self._guides:
                self._guides[guide] = matchers
                self._connection.sendall(frame(kind, payload, guide))

    def _copies(self, grammar: _Grammar) -> list[LLMatcher]:
        with grammar.compiling:
            grammar.compiled = grammar.compiled or [self._compile(*one) for one in grammar.alternatives]
            return [matcher.deep_copy() for matcher in grammar.compiled]

    def _compile(self, kind: str, text: str) -> LLMatcher:
        if self._problem:
            raise ValueError(self._problem)
        written, limits = source(kind, text, self._vocabulary.special_ids), LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary.tokenizer, written, log_level=0, limits=limits)
        # A warning names a keyword that is not enforced, which only a strict tool's arguments may have.
        warnings = [] if kind == "arguments" else matcher.get_grammar_warnings()
        if problem := matcher.get_error() or "; ".join(warnings):
            raise ValueError(problem)
        return matcher

    def _mask(self, matchers: list[LLMatcher]) -> bytes:
        """Alternatives are joined here. In one grammar, the lexer would commit to whichever had the longer lexeme."""
        size = 4 * -(-self._vocabulary.size // 32)
        masks = [matcher.compute_bitmask()[:size] for matcher in matchers]
        for matcher in matchers:
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        if len(masks) == 1:
            return masks[0]
        return functools.reduce(operator.or_, map(int.from_bytes, masks)).to_bytes(size)

    def _guess_masks(self, matchers: list[LLMatcher], guesses: list[int], deadline: float) -> bytes:
        """On copies, so that a guess which the grammar forbids, or which passes a limit, only ends the list."""
        matchers, masks = [matcher.deep_copy() for matcher in matchers], b""
        with contextlib.suppress(ValueError):
            for token in guesses:
                if time.thread_time() > deadline:
                    break
                masks += self._mask(matchers := _after(matchers, [token]))
        return masks

    def _say_busy(self) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(frame(wire.BUSY))

    def _end_at_overrun(self) -> NoReturn:
        reason, guilty, suspects = self._budget.wait_for_overrun(self._say_busy)
        frames = [frame(wire.ERROR, f"{reason}; simplify it".encode(), guide) for guide in guilty]
        frames += [frame(wire.SUSPECTED, reason.encode(), guide) for guide in suspects]
        with self._sending, contextlib.suppress(OSError):
            # The scheduler hears of the end first, so that it sends nothing more here.
            self._connection.sendall(b"".join([frame(wire.ENDING, reason.encode()), *frames]))
            os._exit(0)
        os._exit(1)


def _after(matchers: list[LLMatcher], token_ids: list[int]) -> list[LLMatcher]:
    if len(matchers) == 1:
        left = [matcher for matcher in matchers if matcher.consume_tokens(token_ids)]
    else:
        left = [matcher for matcher in matchers if matcher.try_consume_tokens(token_ids) == len(token_ids)]
    if not left:
        raise ValueError(matchers[0].get_error() or "the output so far does not match it")
    return left


def main() -> NoReturn:
    bind_to_parent()
    # If a grammar uses up the memory, this is the process to lose.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.stack_size(_STACK_BYTES)
    connection = socket.socket(fileno=int(sys.argv[1]))
    with contextlib.suppress(ConnectionError):
        for kind, subject, payload in read_frames(connection.makefile("rb")):
            line, _, text = payload.decode(errors="surrogatepass").partition("\n")
            if kind == wire.START:
                matchers = Matchers(connection, text, **json.loads(line))
            elif kind == wire.DEFINE:
                matchers.define(subject, text, **json.loads(line))
            elif kind == wire.FORGET:
                matchers.forget(subject)
            elif kind == wire.ADVANCE:
                matchers.advance(subject, *json.loads(line))
            else:
                matchers.close(subject)
    os._exit(0)


if __name__ == "__main__":
    main()
