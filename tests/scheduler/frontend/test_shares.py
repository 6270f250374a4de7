"""What the frontend holds before the engine's queue is shared among tenants too."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

import pytest

from phalanx.errors import OverloadedError
from phalanx.scheduler.config import BatchConfig, Config
from phalanx.scheduler.frontend.admission import Admission
from phalanx.scheduler.frontend.frontend import Frontend
from phalanx.scheduler.frontend.lane import Lane
from phalanx.scheduler.frontend.prompts import LONG_CHARACTERS
from phalanx.scheduler.telemetry.counters import Counters


def test_a_tenant_whose_replies_go_unread_does_not_shut_others_out():
    served = SimpleNamespace(placement=SimpleNamespace(limits=SimpleNamespace(max_seqs=2)))
    admission = Admission(BatchConfig(max_queued_requests=8), lambda: served)
    with admission.holding("hog", 20), admission.holding("other", 10):
        for tenant in ("hog", "other"):
            with pytest.raises(OverloadedError, match="30 requests are open"), admission.holding(tenant, 1):
                pass
    with admission.holding("other", 20):
        pass


def test_a_tenant_with_much_text_neither_fills_a_lane_nor_goes_first_with_all_of_it():
    async def main():
        release, order = threading.Event(), []

        def start(tenant):
            return asyncio.ensure_future(lane.run(tenant, 10, lambda: release.wait(60) and order.append(tenant)))

        with contextlib.closing(lane := Lane("test", threads=1, most_characters=50)):
            jobs = [start(tenant) for tenant in ["hog"] * 6 + ["other"]]
            with pytest.raises(OverloadedError):
                await jobs.pop(5)
            release.set()
            await asyncio.gather(*jobs)
        return order

    assert asyncio.run(main()) == ["hog", "other", "hog", "hog", "hog", "hog"]


def test_the_frontend_tokenises_in_the_turn_of_the_calling_tenant():
    async def main():
        frontend = Frontend(Config.of("model"), SimpleNamespace(served=None), None, Counters())
        release, order = threading.Event(), []

        async def call(tenant):
            with frontend.call_log.open("openai", "/tokenize", (), generates=False) as record:
                record.tenant = tenant
                await frontend.off_loop(LONG_CHARACTERS + 1, lambda: release.wait(60) and order.append(tenant))

        calls = asyncio.gather(*map(call, ["hog", "hog", "hog", "other"]))
        await asyncio.sleep(0)
        release.set()
        await calls
        await frontend.close(1)
        return order

    assert asyncio.run(main()) == ["hog", "other", "hog", "hog"]
