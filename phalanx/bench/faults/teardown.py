"""Each fault at each rank under `--on-failure exit`, and the same at random moments."""

import contextlib
import os
import random
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any

import psutil

from phalanx.bench.deployment import Deployment, Server, wait_for
from phalanx.bench.faults.cluster import cluster
from phalanx.bench.faults.injection import FaultyDeployment
from phalanx.bench.faults.setting import Bench, Row, problems
from phalanx.bench.faults.streams import Streams, varied_calls
from phalanx.errors import PhalanxError, UnavailableError
from phalanx.scheduler.lifecycle import EXIT_CANNOT_START, EXIT_GROUP_LOST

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
            yield from (_lose_shard(bench, fault, rank) for rank in ranks)


def _lose_shard(bench: Bench, fault: str, rank: int) -> Row:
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
            torn_down_s = _children_gone_at(deployment, server) - struck_at
            server.popen.kill()
            server.wait()
        left = deployment.leftovers()
        return {"fault": fault, "torn_down_s": torn_down_s, "left_behind": left, "problems": problems(clean=not left)}


def _children_gone_at(deployment: Deployment, server: Server, timeout_s: float = 60) -> float:
    with contextlib.suppress(PhalanxError):
        wait_for(lambda: all(p.pid == server.pid for p in deployment.processes()), "the shards to end", timeout_s)
    return time.time()


# At random moments

_ENDINGS = {
    "kill": ("worker", signal.SIGKILL),
    "freeze": ("worker", signal.SIGSTOP),
    "kill-service": ("service", signal.SIGKILL),
    "freeze-service": ("service", signal.SIGSTOP),
    "kill-scheduler": ("scheduler", signal.SIGKILL),
    "sigterm": ("scheduler", signal.SIGTERM),
    "ctrl-c": ("group", signal.SIGINT),
}
RANDOM_FAULTS = (*_ENDINGS, "exception", "device-error", "hang-gil")


def leaks(bench: Bench) -> Iterator[Row]:
    """Ends a server in a random way at a random moment, from its launch to serving under load."""
    with Deployment() as deployment:
        server = deployment.serve(bench.model, "-tp", bench.size)
        server.wait_serving()
        span_s = 1.25 * (time.time() - server.started_at) * bench.setting.jobs
    rng, faults = random.Random(bench.setting.seed), list(filter(bench.setting.wants, RANDOM_FAULTS))
    plans = [
        (rng.choice(faults), rng.randrange(bench.size), rng.uniform(0, span_s))
        for _ in range(bench.setting.runs or 200)
    ]
    pool = ThreadPoolExecutor(bench.setting.jobs)
    try:
        yield from pool.map(lambda plan: _end_at_random(bench, *plan), plans)
    finally:
        pool.shutdown(cancel_futures=True)


def _end_at_random(bench: Bench, fault: str, rank: int, delay_s: float) -> Row:
    with contextlib.ExitStack() as stack:
        deployment = stack.enter_context(FaultyDeployment())
        server = deployment.serve(bench.model, "-tp", bench.size, "--on-failure", "exit", "--drain-timeout", 60)
        server.address("grpc")
        strike_at, streams = time.monotonic() + delay_s, None
        # A fault in the worker's own code needs it to have something to do.
        while time.monotonic() < strike_at or (fault not in _ENDINGS and not streams):
            if not streams and server.log(lifecycle="serve"):
                streams = stack.enter_context(Streams(server, varied_calls(4, max_tokens=16), repeat=True))
            time.sleep(0.02)
        target, number = _ENDINGS.get(fault, ("", 0))
        scheduler = psutil.Process(server.pid)
        service = wait_for(lambda: scheduler.children()[rank:], "a service")[0]
        worker = wait_for(service.children, "a worker")[0] if target == "worker" else None
        state = server.status()["shards"][rank]["state"]
        if target == "group":
            os.killpg(server.pid, number)
        elif target:
            (worker or (service if target == "service" else scheduler)).send_signal(number)
        else:
            strike(deployment, server, fault, rank)
        code = server.wait()
        if fault == "kill-scheduler":
            _children_gone_at(deployment, server, timeout_s=2)
        left, complaints = deployment.leftovers(), server.complaints()
        if fault in ("sigterm", "ctrl-c"):
            ended_well = code == 0 and not complaints
        else:
            blamed = code in (EXIT_CANNOT_START, EXIT_GROUP_LOST) and [line.get("rank") for line in complaints] == [
                rank
            ]
            ended_well = fault == "kill-scheduler" or blamed
        found = problems(
            clean=not left, the_usual_events=fault == "kill-scheduler" or teardown_events(server) == SEQUENCE
        )
        return {
            "fault": fault,
            "rank": rank,
            "while": state,
            "exit_code": code,
            "left_behind": left,
            "problems": found + ([] if ended_well else [f"said {[line['event'] for line in complaints]}"]),
        }
