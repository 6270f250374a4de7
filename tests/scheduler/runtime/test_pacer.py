import asyncio
import functools
import itertools
import time
from collections import defaultdict

import pytest

from phalanx.scheduler.runtime.pacer import AT_ONCE, LONGEST_WAIT_S, WRITES_PER_S, Pacer, _count_sleeps


def times_of_writes(streams, step_s, calls_a_step=0, sleeps=True):
    """For each stream, over two seconds of made-up time. Every step gives every stream a token."""

    async def run():
        pacer, written, waiting, now = Pacer(itertools.count(1, sleeps).__next__), defaultdict(list), set(), 100.0
        asyncio.get_running_loop().time = lambda: now

        def write(stream):
            written[stream].append(now)
            waiting.remove(stream)

        for tick in range(2000):
            now += 0.001
            if tick % round(1000 * step_s) == 0:
                for stream in sorted(set(range(streams)) - waiting):
                    waiting.add(stream)
                    pacer.add(functools.partial(write, stream))
                for _ in range(calls_a_step):
                    pacer.after_arrival()
                pacer.after_step()
            await asyncio.sleep(0)
        return [written[stream] for stream in range(streams)]

    return asyncio.run(run())


def longest_gap_s(written):
    return max(later - earlier for times in written for earlier, later in itertools.pairwise(times))


@pytest.mark.parametrize(("streams", "step_s"), [(1, 0.001), (16, 0.01), (AT_ONCE, 0.04)])
def test_few_streams_are_written_to_after_every_step(streams, step_s):
    assert {len(times) for times in times_of_writes(streams, step_s)} == {round(2 / step_s)}


def test_many_streams_share_the_writes_of_a_second_evenly():
    written = times_of_writes(256, 0.01)
    assert sum(map(len, written)) == pytest.approx(2 * WRITES_PER_S, rel=0.03)
    assert longest_gap_s(written) < 1.25 * 256 / WRITES_PER_S


def test_streams_are_written_to_though_no_further_step_comes():
    assert {len(times) for times in times_of_writes(256, 2)} == {1}


@pytest.mark.parametrize("load", [{"calls_a_step": 10}, {"sleeps": False}])
def test_new_calls_and_a_busy_loop_go_first_but_no_stream_waits_long(load):
    assert {len(times) for times in times_of_writes(4, 0.01, **load)} == {200}
    written = times_of_writes(200, 0.01, **load)
    assert sum(map(len, written)) < WRITES_PER_S
    assert longest_gap_s(written) < 1.1 * LONGEST_WAIT_S


def test_the_pacer_sees_when_its_thread_has_slept():
    before = _count_sleeps()
    time.sleep(0.01)
    assert _count_sleeps() > before


def test_a_thousand_streams_get_more_writes_and_do_not_wait_longer():
    assert longest_gap_s(times_of_writes(1000, 0.04)) < 1.25 * LONGEST_WAIT_S
