"""Each silent fault at each rank: whether it is found, how soon, and what the streams saw."""

import contextlib
import itertools
import os
import signal
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from phalanx.bench.deployment import Server, wait_for
from phalanx.bench.faults.injection import FaultyDeployment
from phalanx.bench.faults.recover import verdict
from phalanx.bench.faults.setting import Bench, Row
from phalanx.bench.faults.streams import Streams, long_calls, undisturbed
from phalanx.bench.faults.teardown import logged_at
from phalanx.errors import PhalanxError
from phalanx.scheduler.group.faults import Cause

CAUSES = {
    "flip-weights": Cause.DAMAGED_WEIGHTS,
    "flip-cache": Cause.DAMAGED_CACHE,
    "flip-mirror": Cause.DAMAGED_MIRROR,
    "miscompute": Cause.WRONG_RESULT,
    "slow-down": Cause.SLOW,
}
FAULTS = tuple(CAUSES)

_HARMLESS = ("flip-mirror", "slow-down")
"""These may change no token at all. The others may change tokens until they are found."""
_CALLS = long_calls(4, shared=40, own=8, max_tokens=32)
"""Their first blocks are full and shared, so a damaged block stays in the cache, and in use, until it is found."""


def alarms(server: Server) -> list[dict[str, Any]]:
    """The log's lines that report a silent fault."""
    return [line for line in server.complaints() if line.get("cause") in CAUSES.values()]


def table(bench: Bench) -> Iterator[Row]:
    return run_cases(bench, itertools.product(filter(bench.setting.wants, FAULTS), range(bench.size)))


def run_cases(bench: Bench, cases: Iterable[tuple[str, int]]) -> Iterator[Row]:
    """Each case is a fault and a rank."""
    left = deque(cases)
    while left:
        with FaultyDeployment() as deployment:
            trials = _SilentTrials(deployment, deployment.serve(bench.model, "-tp", bench.size, "--standby", 1))
            while left:
                yield (row := trials.run(*left.popleft(), bench.setting.patience_s))
                # A fault that is still there would spoil the next trial.
                if row.get("problems"):
                    break


class _SilentTrials:
    def __init__(self, deployment: FaultyDeployment, server: Server) -> None:
        self._deployment = deployment
        self._server = server
        server.wait_serving()
        self._judge = undisturbed(server, _CALLS)

    def run(self, fault: str, rank: int, patience_s: float) -> Row:
        server, row = self._server, {"fault": fault, "rank": rank}
        before, known = server.wait_serving(standbys=1), len(alarms(server))
        if fault == "flip-weights" and before["device"] != "cpu":
            return row | {"skipped": "no process can write to held weights on a GPU"}
        with Streams(server, _CALLS, repeat=True) as streams:
            streams.wait_for_tokens(4)
            struck_at = self._strike(fault, rank, before)
            with contextlib.suppress(PhalanxError):
                wait_for(lambda: alarms(server)[known:], "an alarm", patience_s, every_s=0.2)
            if not (raised := alarms(server)[known:]):
                return row | {"cause": None, "problems": [f"not found in {patience_s:g} s"]}
            with contextlib.suppress(PhalanxError):
                server.wait_serving(before["epoch"] + 1, timeout_s=patience_s)
            meanwhile = self._judge(streams.finish())
        with Streams(server, _CALLS) as streams:
            afterwards = self._judge(streams.finish())
        after, raised = server.wait_serving(), alarms(server)[known:]
        shard, faults = after["shards"][rank], [entry for entry in after["timeline"] if entry["event"] == "fault"]
        checks = {
            "the_right_cause": {line["cause"] for line in raised} == {CAUSES[fault]},
            "blaming_the_rank": {line.get("rank") for line in raised} == {rank},
            "all_finished_meanwhile": not meanwhile["failed"],
            "harmless": fault not in _HARMLESS or not meanwhile.get("changed"),
        }
        if fault == "flip-weights":
            checks["loaded_again"] = shard["weights"] == "files"
        elif fault == "slow-down":
            checks["replaced_by_the_standby"] = shard["pid"] == before["standbys"][0]["pid"] and not shard.get("slow")
            checks["a_planned_change"] = all(entry["epoch"] < before["epoch"] for entry in faults)
        return row | {
            "cause": raised[0]["cause"],
            "named_rank": raised[0].get("rank"),
            "detected_s": logged_at(raised[0]) - struck_at,
            "changed_until_found": meanwhile.get("changed"),
            **verdict(afterwards, **checks),
        }

    def _strike(self, fault: str, rank: int, status: dict[str, Any]) -> float:
        if fault != "flip-mirror":
            return self._deployment.struck_at(self._deployment.inject(fault, rank, at="decode"))
        # A page is read only by a restore, so the rank must be replaced first.
        order = self._deployment.inject(fault, rank, at="before-restore")
        os.kill(status["shards"][rank]["pid"], signal.SIGKILL)
        return self._deployment.struck_at(order)
