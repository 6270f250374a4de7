import asyncio
import functools

import pytest

from phalanx.scheduler.runtime.pacer import Pacer


@pytest.mark.parametrize(("streams", "at_once"), [(32, 32), (33, 8), (256, 8)])
def test_a_step_is_followed_by_few_writes_and_no_stream_is_left_waiting(streams, at_once):
    async def run():
        pacer, written, last = Pacer(), [], asyncio.Event()
        for stream in range(streams - 1):
            pacer.add(functools.partial(written.append, stream))
        pacer.add(lambda: (written.append(streams - 1), last.set()))
        pacer.after_step()
        assert len(written) == at_once
        await asyncio.wait_for(last.wait(), 60)
        assert written == list(range(streams))

    asyncio.run(run())


@pytest.mark.parametrize(("event", "more"), [(Pacer.after_step, 8), (Pacer.after_arrival, 0)])
def test_writes_that_fill_a_quiet_time_give_way_to_steps_and_new_calls(event, more):
    async def run():
        pacer, written = Pacer(), []
        for stream in range(256):
            pacer.add(functools.partial(written.append, stream))
        pacer.after_step()
        while len(written) == 8:  # noqa: ASYNC110
            await asyncio.sleep(0)
        before = len(written)
        assert before <= 40
        # With the loop's clock stopped, the quiet time never begins again.
        asyncio.get_running_loop().time = lambda: 0
        event(pacer)
        for _ in range(20):
            await asyncio.sleep(0)
        assert len(written) == before + more

    asyncio.run(run())
