"""Threads that last only as long as their work."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar

T = TypeVar("T")


def in_daemon_thread(call: Callable[[], T], name: str) -> asyncio.Future[T]:
    """For a call that cannot be interrupted. If it hangs, it holds up neither another call nor the exit."""
    result = Future[T]()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, name=name, daemon=True).start()
    return asyncio.wrap_future(result)


def share_out(items: Sequence[T], workers: Sequence[Callable[[T], None]], name: str) -> None:
    """Has one of the workers do each item. The first worker runs on this thread, and each other on its own.

    A worker begins with a run of neighbouring items, since two threads that first touch one huge page each clear a
    page for it. It then takes from the ends of the other runs. An error stops all workers, and is raised once they have
    stopped.
    """
    bounds = [len(items) * index // len(workers) for index in range(len(workers) + 1)]
    runs = [deque(items[start:stop]) for start, stop in pairwise(bounds)]

    def take(own: deque[T]) -> list[T]:
        for run in own, *runs:
            with contextlib.suppress(IndexError):
                return [run.popleft() if run is own else run.pop()]
        return []

    def work(index: int) -> None:
        try:
            while taken := take(runs[index]):
                workers[index](*taken)
        finally:
            for run in runs:
                run.clear()

    with ThreadPoolExecutor(len(workers), name) as threads:
        others = [threads.submit(work, index) for index in range(1, len(workers))]
        work(0)
    for other in others:
        other.result()
