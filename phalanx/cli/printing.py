"""Prints a reply as it streams."""

import sys

from phalanx.protos import inference_pb2 as pb


class ReplyPrinter:
    """Thought goes to standard error, so that a pipe gets the answer alone and a terminal shows both."""

    def __init__(self) -> None:
        self._has_begun = self._is_thinking = False

    def add(self, response: pb.GenerateResponse) -> None:
        self._has_begun = True
        if response.reasoning:
            self._is_thinking = True
            print(response.reasoning, end="", file=sys.stderr, flush=True)
        if response.text:
            self._end_thought()
            print(response.text, end="", flush=True)

    def close(self) -> None:
        self._end_thought()
        if self._has_begun:
            print(flush=True)

    def _end_thought(self) -> None:
        if self._is_thinking:
            self._is_thinking = False
            print("\n", file=sys.stderr, flush=True)
