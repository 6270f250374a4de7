"""A budget for thought holds no step up until it is spent."""

import pytest

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.engine import Engine
from phalanx.scheduler.request import Limits, new_request
from phalanx.scheduler.sampling import Sampling


@pytest.mark.parametrize(("ends_after", "waiting"), [(99, [5, 6, 7, 8]), (2, []), (6, [5, 6])])
def test_steps_wait_for_masks_only_from_the_budget_until_the_masks_end(ends_after, waiting):
    engine, epoch = Engine(Config.of("fake")), pb.Epoch(run_id="run", number=1)
    engine.refusal = ""
    engine.clear_cache(8)
    engine.open_epoch(epoch, 64, 8)
    request = new_request("a", [1, 2], Sampling(thinking_token_budget=5, max_tokens=9), Limits(99, 32, frozenset()))
    sequence, waited = engine.submit(request, 0), []
    for place in range(9):
        step = engine.next_step()
        if step.awaits_masks:
            waited.append(place)
            assert engine.next_masks() is None
            sequence.mask = b""
            assert not engine.next_masks().masks.samples
        engine.on_result(0, pb.StepResponse(epoch=epoch, step=step.step, token_ids=[3]))
        if place == ends_after:
            sequence.end_masks()
    assert (waited, sequence.finished) == (waiting, True)
