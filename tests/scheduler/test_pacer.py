import asyncio
import functools

import pytest

from phalanx.scheduler.pacer import Pacer


@pytest.mark.parametrize(("streams", "at_once"), [(32, 32), (256, 8)])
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
