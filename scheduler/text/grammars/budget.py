"""The time and memory that grammars may take. A thread in llguidance cannot be stopped, so the whole process must."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import psutil

MAX_CPU_S = 10
"""To compile a grammar, or to work out one mask."""
MAX_GROWTH_BYTES = 512 << 20
"""During either of those."""
MAX_BYTES = 2 << 30
"""For all grammars together."""
_CHECK_EVERY_S = 0.05


class GrammarUsage(NamedTuple):
    """Since a guide's job began."""

    guide: int
    grammar: int
    cpu_s: float
    process_cpu_s: float
    process_growth_bytes: int


class Overrun(NamedTuple):
    reason: str
    guilty: Collection[int] = ()
    suspects: Collection[int] = ()


def judge(running: Collection[GrammarUsage], held_bytes: int) -> Overrun | None:
    """Memory is not counted by thread, so a grammar is guilty of using it only if little else has run meanwhile."""
    if slow := [job.guide for job in running if job.cpu_s > MAX_CPU_S]:
        return Overrun(f"it takes over {MAX_CPU_S} s of CPU time", guilty=slow)
    if grown := [job for job in running if job.process_growth_bytes > MAX_GROWTH_BYTES]:
        reason, oldest = f"it needs over {MAX_GROWTH_BYTES >> 20} MiB", max(grown, key=lambda job: job.process_cpu_s)
        busy = [job for job in running if 4 * job.cpu_s >= max(other.cpu_s for other in grown)]
        same = [job for job in busy if job.grammar == oldest.grammar]
        if sum(job.cpu_s for job in same) > 0.8 * oldest.process_cpu_s:
            return Overrun(reason, guilty=[job.guide for job in same])
        return Overrun(reason, suspects=[job.guide for job in busy])
    return Overrun(f"grammars need over {MAX_BYTES >> 30} GiB in all") if held_bytes > MAX_BYTES else None


class _Start(NamedTuple):
    grammar: int
    clock: int
    cpu_s: float
    process_cpu_s: float
    held_bytes: int


class GrammarBudget:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._base_bytes = self._bytes = self._process.memory_info().rss
        self._running: dict[int, _Start] = {}

    @contextlib.contextmanager
    def charging(self, guide: int, grammar: int) -> Iterator[None]:
        """Counts what this thread does in the block."""
        clock = time.pthread_getcpuclockid(threading.get_ident())
        self._running[guide] = _Start(grammar, clock, time.thread_time(), time.process_time(), self._bytes)
        try:
            yield
        finally:
            del self._running[guide]

    def wait_for_overrun(self, on_progress: Callable[[], None]) -> Overrun:
        """Until then it reports each time that a job has run since the check before."""
        before: dict[int, float] = {}
        while not (overrun := judge(running := self._measure(), self._bytes - self._base_bytes)):
            if any(job.cpu_s > before.get(job.guide, job.cpu_s) for job in running):
                on_progress()
            before = {job.guide: job.cpu_s for job in running}
            time.sleep(_CHECK_EVERY_S)
        return overrun

    def _measure(self) -> list[GrammarUsage]:
        self._bytes, now_s = self._process.memory_info().rss, time.process_time()
        return [
            GrammarUsage(
                guide, grammar, time.clock_gettime(clock) - cpu_s, now_s - process_cpu_s, self._bytes - held_bytes
            )
            for guide, (grammar, clock, cpu_s, process_cpu_s, held_bytes) in self._running.copy().items()
        ]
