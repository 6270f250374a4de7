import asyncio

import pytest

from phalanx.errors import DeadlineError
from phalanx.host.clock import Interruption
from phalanx.scheduler.api.grpc.crowds import BUSY_CALLS, Crowds


@pytest.mark.parametrize(
    ("open_calls", "apart_s", "at_once"), [(BUSY_CALLS - 1, 0, 5), (BUSY_CALLS, 0.1, 5), (BUSY_CALLS, 0, 1)]
)
def test_only_calls_that_come_close_together_at_a_busy_server_wait_for_each_other(open_calls, apart_s, at_once):
    async def run():
        crowds, calls, now = Crowds(lambda: open_calls), [], 100.0
        asyncio.get_running_loop().time = lambda: now
        for _ in range(5):
            now += apart_s
            calls.append(asyncio.create_task(crowds.join()))
            await asyncio.sleep(0)
        assert sum(call.done() for call in calls) == at_once
        # A caller that leaves takes no other with it.
        calls.pop().cancel()
        now += 0.01
        await asyncio.gather(*calls)

    asyncio.run(run())


async def too_late():
    return DeadlineError("Too late.")


def test_an_interruption_raises_its_error_and_leaves_the_task_able_to_go_on():
    async def run():
        with pytest.raises(DeadlineError, match="Too late"), Interruption(0, too_late):
            await asyncio.Event().wait()
        assert not asyncio.current_task().cancelling()
        with Interruption(0, too_late):
            pass
        await asyncio.sleep(0.01)

    asyncio.run(run())


def test_a_cancellation_that_comes_with_an_interruption_stands():
    async def run():
        task = asyncio.current_task()

        async def cancel_too():
            task.cancel()
            return await too_late()

        with Interruption(0, cancel_too):
            await asyncio.Event().wait()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(run())
