"""Each fault at each rank under `--on-failure exit`."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from phalanx.bench.deployment import Deployment, Server, wait_for
from phalanx.bench.faults.cluster import cluster
from phalanx.bench.faults.injection import FaultyDeployment
from phalanx.bench.faults.setting import Bench, Row, problems
from phalanx.bench.faults.streams import Streams, varied_calls
from phalanx.errors import PhalanxError, UnavailableError
from phalanx.scheduler.group.lifecycle import EXIT_GROUP_LOST

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
INJECTED = ("exception", "device-error", "hang", "hang-gil")
CUTS = ("cut", "cut-peers")
OF_SCHEDULER = {"kill-scheduler": signal.SIGKILL, "freeze-scheduler": signal.SIGSTOP}
FAULTS = (*SIGNALS, *INJECTED, *CUTS, *OF_SCHEDULER)
SEQUENCE = ["fence", "abort", "collect", "kill", "report"]

_LOAD = varied_calls(8, max_tokens=100)


def logged_at(line: dict[str, Any]) -> float:
    return datetime.fromisoformat(line["timestamp"]).timestamp()


def teardown_events(server: Server) -> list[str]:
    return [line["lifecycle"] for line in server.log() if line.get("lifecycle") in SEQUENCE]


def strike(deployment: FaultyDeployment, server: Server, fault: str, rank: int) -> float:
    """Makes a rank suffer a fault that needs no network, and returns when it did."""
    if fault not in SIGNALS:
        return deployment.struck_at(deployment.inject(fault, rank))
    pid, struck_at = server.worker(rank), time.time()
    os.kill(pid, SIGNALS[fault])
    return struck_at


def table(bench: Bench) -> Iterator[Row]:
    for fault in filter(bench.setting.wants, FAULTS):
        if fault in OF_SCHEDULER:
            yield _lose_scheduler(bench, fault)
        elif fault in CUTS and not bench.network:
            yield {"fault": fault, "skipped": "no network namespaces here"}
        else:
            # With two ranks there is only one link between peers to cut.
            ranks = range(1 if (fault, bench.size) == ("cut-peers", 2) else bench.size)
            yield from (lose_shard(bench, fault, rank) for rank in ranks)


def lose_shard(bench: Bench, fault: str, rank: int) -> Row:
    with contextlib.ExitStack() as stack:
        deployment, shards = stack.enter_context(FaultyDeployment()), None
        if fault in CUTS and bench.network:
            shards = stack.enter_context(cluster(deployment, bench.network, bench.size))
            server = deployment.scheduler(bench.model, shards.addresses, "--on-failure", "exit")
        else:
            server = deployment.serve(bench.model, "-tp", bench.size, "--on-failure", "exit")
        server.wait_serving()
        streams = stack.enter_context(Streams(server, _LOAD, repeat=True))
        streams.wait_for_tokens(2)
        if shards and bench.network:
            struck_at = time.time()
            other = bench.network if fault == "cut" else shards.hosts[(rank + 1) % bench.size]
            bench.network.cut(shards.hosts[rank], other)
        else:
            struck_at = strike(deployment, server, fault, rank)
        code, exited_at = server.wait(), time.time()
        if shards:
            shards.stop()
        left, errors = deployment.leftovers(), server.complaints()
        cut_short = [stream.error for stream in streams.finish() if not stream.finish_reason]
        return {
            "fault": fault,
            "rank": rank,
            "cause": errors[0].get("cause") if errors else None,
            "detected_s": logged_at(server.logged(lifecycle="fence")) - struck_at,
            "torn_down_s": logged_at(server.logged(lifecycle="report")) - struck_at,
            "exited_s": exited_at - struck_at,
            "left_behind": left,
            "problems": problems(
                clean=not left,
                the_usual_events=teardown_events(server) == SEQUENCE,
                the_documented_exit_code=code == EXIT_GROUP_LOST,
                one_line_blaming_the_rank=[line.get("rank") for line in errors]
                == [None if fault == "cut-peers" else rank],
                one_crash_report=len(deployment.crash_reports()) == 1,
                told_to_clients=all(isinstance(error, UnavailableError) for error in cut_short)
                and any("The shards failed" in str(error) for error in cut_short),
            ),
        }


def _lose_scheduler(bench: Bench, fault: str) -> Row:
    with FaultyDeployment() as deployment:
        server = deployment.serve(bench.model, "-tp", bench.size)
        server.wait_serving()
        with Streams(server, _LOAD, repeat=True) as streams:
            streams.wait_for_tokens(2)
            if fault == "kill-scheduler":
                # The hardest case: one rank is stuck, and the others wait for it in a collective.
                strike(deployment, server, "hang-gil", 0)
            struck_at = time.time()
            os.kill(server.pid, OF_SCHEDULER[fault])
            torn_down_s = children_gone_at(deployment, server) - struck_at
            server.popen.kill()
            server.wait()
        left = deployment.leftovers()
        return {"fault": fault, "torn_down_s": torn_down_s, "left_behind": left, "problems": problems(clean=not left)}


def children_gone_at(deployment: Deployment, server: Server, timeout_s: float = 60) -> float:
    with contextlib.suppress(PhalanxError):
        wait_for(lambda: all(p.pid == server.pid for p in deployment.processes()), "the shards to end", timeout_s)
    return time.time()
