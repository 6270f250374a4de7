"""The run loop and the retry policy of a batch, against a scripted transport."""

import time
from collections import deque

import pytest

from phalanx.offline.batches.run_loop import Retry, run_requests


class Scripted:
    """`answer(request, others)` decides an attempt's outcome as it starts. Retries end before answers do."""

    def __init__(self, answer):
        self.answer, self.ended, self.started, self.most_open, self.is_closed = answer, deque(), [], 0, False

    def start(self, number, request):
        outcome = self.answer(request, sum(not isinstance(other, Retry) for _, other in self.ended))
        (self.ended.appendleft if isinstance(outcome, Retry) else self.ended.append)((number, outcome))
        self.started.append(request)
        self.most_open = max(self.most_open, len(self.ended))

    def wait(self, timeout_s):
        return self.ended.popleft() if self.ended else time.sleep(timeout_s)

    def close(self):
        self.is_closed = True


def run(transport, requests, window):
    return dict(run_requests(lambda: transport, enumerate(requests), window))


def test_a_queue_full_of_the_batchs_own_requests_is_waited_out_with_few_attempts():
    transport = Scripted(lambda request, others: request if others < 4 else Retry(0, "gone", is_full=True))
    assert run(transport, range(200), 16) == dict(enumerate(range(200)))
    assert transport.most_open == 16 and len(transport.started) < 300


def test_a_server_that_takes_nothing_is_spared_and_then_given_up():
    transport, began_at = Scripted(lambda *_: Retry(0.3, "gone")), time.monotonic()
    assert run(transport, range(100), 4) == dict.fromkeys(range(100), "gone")
    assert time.monotonic() - began_at >= 0.3 and len(transport.started) < 20


def test_an_exception_in_place_of_a_request_is_its_outcome():
    transport, error = Scripted(lambda request, _: request), ValueError()
    assert run(transport, ["a", error, "c"], 1) == {0: "a", 1: error, 2: "c"}
    assert transport.started == ["a", "c"]


def test_the_transport_is_closed_with_the_generator_and_after_an_error():
    transport = Scripted(lambda request, _: request or Retry())
    outcomes = run_requests(lambda: transport, enumerate(["a", ""]), 1)
    assert next(outcomes) == (0, "a") and not transport.is_closed
    outcomes.close()
    assert transport.is_closed
    with pytest.raises(ZeroDivisionError):
        run(transport := Scripted(lambda *_: 1 / 0), "a", 1)
    assert transport.is_closed
