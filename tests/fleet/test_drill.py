"""No fault of a replica, a scheduler or the KV store loses or changes a request. `-s` shows what each fault moved."""

import pytest

from tests.fleet.calls import every_call, fold
from tests.fleet.drill import FAULTS, running
from tests.fleet.model import save_model
from tests.valkey import needs_valkey

_EXTRA_FAULTS = 30


def _kinds(calls):
    return {kind for call in calls for kind in [(call.api, call.is_stream), call.feature, call.tenant]}


def _what_is_unproven(drill):
    """Each fault that has not yet shown what it is there for, or else a cheap one that will."""
    moves, counts = drill.moves(), drill.store_counts()
    idle = set(FAULTS) - {strike.fault for _, strike in moves}
    if not counts["rejected_values"]:
        idle.add("damage-store")
    if not counts["fetched_tokens"] or _kinds(call for call, _ in moves) != _kinds(every_call()):
        idle.add("freeze-scheduler")
    return sorted(idle)


@needs_valkey
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
@pytest.mark.parametrize(
    ("count", "replicas"),
    [
        pytest.param(len(FAULTS), 2, marks=[pytest.mark.slow, pytest.mark.timeout(900)]),
        pytest.param(200, 3, marks=[pytest.mark.large, pytest.mark.timeout(3600)]),
    ],
)
def test_random_faults_lose_and_change_no_request(tmp_path, count, replicas):
    save_model(tmp_path)
    with running(tmp_path, replicas, seed=count) as drill:
        for call, answer in drill.expected.items():
            said = " ".join(answer)
            assert ("tool" in call.feature) == any(word in said for word in ("arguments", "tool_use")), call
            has_thought = any(field.endswith(("reasoning", "thinking", "reasoning_text/text")) for field in answer)
            assert has_thought == (call.feature == "thought"), call

        faults = [fault for _ in range(0, count, len(FAULTS)) for fault in drill.rng.sample(FAULTS, len(FAULTS))]
        for index, fault in enumerate(faults[:count]):
            # Now and then the last ready replica may be struck too, and its streams must wait.
            drill.strike(fault, spares=int(index % 8 != 7))
        while unproven := _what_is_unproven(drill):
            assert len(drill.strikes) < count + _EXTRA_FAULTS, drill.report()
            drill.strike(unproven[0])

        drill.finish()
        print(f"\n{drill.report()}")
        assert not drill.load.problems, "\n".join(drill.load.problems[:5])
        assert len({strike.time for _, strike in drill.moves()}) > 0.7 * count, drill.report()
        assert [line for line in drill.gateway.complaints() if line["level"] != "warning"] == []


def test_answers_differ_by_a_gap_or_a_repeat_and_not_by_their_chunks():
    def chunk(text, *token_ids, index=0):
        return {"id": text, "choices": [{"index": index, "text": text, "token_ids": list(token_ids)}]}

    whole = fold([chunk("ab", 1, 2), chunk("c", 3, index=1)])
    assert whole == fold([chunk("a", 1), chunk("c", 3, index=1), chunk("b", 2)])
    assert whole != fold([chunk("a", 1), chunk("c", 3, index=1)])
    assert whole != fold([chunk("a", 1), chunk("ab", 1, 2), chunk("c", 3, index=1)])
    assert whole != fold([chunk("ab", 1, 2), chunk("c", 3)])
