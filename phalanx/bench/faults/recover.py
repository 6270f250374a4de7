"""Faults under `--on-failure recover`, as the open streams see them."""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from phalanx.bench.deployment import Deployment, Server
from phalanx.bench.faults.cluster import cluster
from phalanx.bench.faults.injection import FaultyDeployment
from phalanx.bench.faults.network import Network
from phalanx.bench.faults.setting import Bench, Row, problems
from phalanx.bench.faults.streams import Streams, undisturbed, varied_calls
from phalanx.bench.faults.teardown import CUTS, INJECTED, SEQUENCE, SIGNALS, strike, teardown_events

_ONE_MACHINE = (*SIGNALS, *INJECTED, "kill-all", "freeze-all", "kill-in-recovery")
_REMOTE = ("new-address", *CUTS)
FAULTS = (*_ONE_MACHINE, *_REMOTE)


def verdict(counts: dict[str, int], **checks: object) -> Row:
    found = problems(all_finished=not counts["failed"], the_same_tokens=not counts.get("changed"), **checks)
    return {**counts, "problems": found}


class _Trials:
    """Disturbs the same 16 streams again and again."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._calls = varied_calls(16, max_tokens=32)
        server.wait_serving()
        self._judge = undisturbed(server, self._calls)

    def run(self, fault: str, rank: int | None, disturb: Callable[[], object]) -> Row:
        epoch = self._server.wait_serving()["epoch"]
        errors_before, events_before = len(self._errors()), len(teardown_events(self._server))
        with Streams(self._server, self._calls, repeat=True) as streams:
            streams.wait_for_tokens(4)
            struck_at = time.time()
            disturb()
            self._server.wait_serving(epoch + 1)
            seen = streams.finish()
        pause_s = max(stream.longest_pause_s(struck_at) for stream in seen)
        errors = self._errors()[errors_before:]
        checked = verdict(
            self._judge(seen),
            the_usual_events=teardown_events(self._server)[events_before:] == SEQUENCE * len(errors),
            blaming_the_rank=rank is None or errors[0].get("rank") == (None if fault == "cut-peers" else rank),
        )
        return {"fault": fault, "rank": rank, "cause": errors[0].get("cause"), "longest_pause_s": pause_s, **checked}

    def _errors(self) -> list[dict[str, Any]]:
        return [line for line in self._server.complaints() if "outcome" in line]


def table(bench: Bench) -> Iterator[Row]:
    if faults := list(filter(bench.setting.wants, _ONE_MACHINE)):
        yield from _on_one_machine(bench, faults)
    if faults := list(filter(bench.setting.wants, _REMOTE)):
        if bench.network:
            yield from _across_hosts(bench, bench.network, faults)
        else:
            yield from ({"fault": fault, "skipped": "no network namespaces here"} for fault in faults)


def _on_one_machine(bench: Bench, faults: list[str]) -> Iterator[Row]:
    with FaultyDeployment() as deployment:
        server = deployment.serve(bench.model, "-tp", bench.size)
        trials = _Trials(server)

        def disturb(fault: str, rank: int) -> None:
            if fault.endswith("-all"):
                for shard in server.status()["shards"]:
                    os.kill(shard["pid"], SIGNALS[fault.removesuffix("-all")])
            elif fault == "kill-in-recovery":
                second = deployment.inject("kill", (rank + 1) % bench.size, at="join")
                strike(deployment, server, "kill", rank)
                deployment.struck_at(second)
            else:
                strike(deployment, server, fault, rank)

        for fault in faults:
            for rank in [None] if fault.endswith("-all") else list(range(bench.size)):
                yield trials.run(fault, rank, lambda: disturb(fault, rank or 0))  # noqa: B023


def _across_hosts(bench: Bench, network: Network, faults: list[str]) -> Iterator[Row]:
    with Deployment() as deployment, cluster(deployment, network, bench.size) as shards:
        server = deployment.scheduler(bench.model, shards.addresses)
        trials = _Trials(server)

        def disturb(fault: str, rank: int) -> None:
            if fault == "new-address":
                shards.shards[rank].popen.kill()
                shards.start(rank)
                return
            epoch = server.status()["epoch"]
            pair = shards.hosts[rank], network if fault == "cut" else shards.hosts[(rank + 1) % bench.size]
            network.cut(*pair)
            server.logged(lifecycle="report", epoch=epoch + 1)
            network.mend(*pair)

        for fault in faults:
            for rank in range(bench.size):
                yield trials.run(fault, rank, lambda: disturb(fault, rank))  # noqa: B023
