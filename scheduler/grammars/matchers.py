"""The grammar process: tokens in, masks out."""

import contextlib
import functools
import json
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

import llguidance
from llguidance import LLMatcher

from phalanx.processes import bind_to_parent
from phalanx.scheduler.grammars import wire

_SLOW_S = 0.005
_STACK_BYTES = 256 << 20
"""llguidance recurses along a chain of rules or $refs."""


class Matchers:
    def __init__(self, connection: socket.socket, start: dict[str, Any]) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._vocab_size = start["vocab_size"]
        self._tokenizer = functools.cache(
            lambda: llguidance.LLTokenizer(start["tokenizer"], self._vocab_size, start["eos_token_ids"])
        )
        self._compiled = functools.lru_cache(32)(self._compile)
        self._matchers: dict[int, LLMatcher | None] = {}
        # Apart, so that slow grammars delay only each other.
        self._quick, self._slow = ThreadPoolExecutor(4), ThreadPoolExecutor(8)

    def advance(self, guide: int, job: dict[str, Any]) -> None:
        self._matchers.setdefault(guide, None)
        (self._slow if job["constraint"] or job["slow"] else self._quick).submit(self._answer, guide, job)

    def close(self, guide: int) -> None:
        with self._sending:
            self._matchers.pop(guide, None)

    def _answer(self, guide: int, job: dict[str, Any]) -> None:
        if guide not in self._matchers:
            return
        matcher = self._matchers.get(guide)
        try:
            matcher = matcher or self._compiled(*job["constraint"]).deep_copy()
            started = time.thread_time()
            matcher.consume_tokens(job["token_ids"])
            payload = matcher.compute_bitmask()[: 4 * -(-self._vocab_size // 32)]
            kind = wire.SLOW_MASK if time.thread_time() - started > _SLOW_S else wire.MASK
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except BaseException as error:
            # A panic in Rust is no Exception.
            kind, payload = wire.ERROR, (str(error) or type(error).__name__).encode(errors="replace")
        with self._sending, contextlib.suppress(OSError):
            if guide in self._matchers:
                self._matchers[guide] = matcher
                self._connection.sendall(wire.frame(guide, kind, payload))

    def _compile(self, kind: Any, text: str) -> LLMatcher:
        if kind == "json_schema":
            grammar = LLMatcher.grammar_from_json_schema("{}" if text == "true" else text, defaults=wire.JSON_STYLE)
        elif kind == "choice":
            if not (choices := json.loads(text)):
                raise ValueError("it has no choices")
            grammar = "start: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
        else:
            grammar = llguidance.grammar_from(kind, text)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer(), grammar, log_level=0, limits=limits)
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise ValueError(problem)
        return matcher


def main() -> NoReturn:
    bind_to_parent()
    # If a grammar uses up the memory, this is the process to lose.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.stack_size(_STACK_BYTES)
    connection = socket.socket(fileno=int(sys.argv[1]))
    stream = connection.makefile("rb")
    with contextlib.suppress(ConnectionError):
        while header := stream.read(wire.HEADER.size):
            guide, length, kind = wire.HEADER.unpack(header)
            if kind == wire.START:
                matchers = Matchers(connection, json.loads(stream.read(length)))
            elif kind == wire.ADVANCE:
                matchers.advance(guide, json.loads(stream.read(length)))
            else:
                matchers.close(guide)
    os._exit(0)


if __name__ == "__main__":
    main()
