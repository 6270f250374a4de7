"""Ends a server in a random way at a random moment, from its launch to serving under load, and looks for remains."""

import contextlib
import os
import random
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil

from phalanx.bench.deployment import Deployment, wait_for
from phalanx.bench.faults.injection import FaultyDeployment
from phalanx.bench.faults.setting import Bench, Row, problems
from phalanx.bench.faults.streams import Streams, varied_calls
from phalanx.bench.faults.teardown import SEQUENCE, children_gone_at, strike, teardown_events
from phalanx.bench.held_memory import HeldWatch, shared_mib
from phalanx.errors import PhalanxError
from phalanx.scheduler.group.lifecycle import EXIT_CANNOT_START, EXIT_GROUP_LOST

_ENDINGS = {
    "kill": ("worker", signal.SIGKILL),
    "freeze": ("worker", signal.SIGSTOP),
    "kill-service": ("service", signal.SIGKILL),
    "freeze-service": ("service", signal.SIGSTOP),
    "kill-scheduler": ("scheduler", signal.SIGKILL),
    "sigterm": ("scheduler", signal.SIGTERM),
    "ctrl-c": ("group", signal.SIGINT),
}
FAULTS = (*_ENDINGS, "exception", "device-error", "hang-gil")


def table(bench: Bench) -> Iterator[Row]:
    with Deployment() as deployment:
        server = deployment.serve(bench.model, "-tp", bench.size)
        server.wait_serving()
        span_s = 1.25 * (time.time() - server.started_at) * bench.setting.jobs
    rng, faults = random.Random(bench.setting.seed), list(filter(bench.setting.wants, FAULTS))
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
        deployment, shared_before = stack.enter_context(FaultyDeployment()), shared_mib()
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
        (watch := stack.enter_context(HeldWatch())).look(deployment.processes())
        held = watch.alive()
        if target == "group":
            os.killpg(server.pid, number)
        elif target:
            (worker or (service if target == "service" else scheduler)).send_signal(number)
        else:
            strike(deployment, server, fault, rank)
        code = server.wait()
        if fault == "kill-scheduler":
            children_gone_at(deployment, server, timeout_s=2)
        left, complaints = deployment.leftovers(), server.complaints()
        # The kernel frees what was in a closed socket's queue a little later.
        with contextlib.suppress(PhalanxError):
            wait_for(lambda: not watch.alive(), "held weights to be freed", timeout_s=5)
        left += [f"memfd {file.name}" for file in watch.alive()]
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
            "held_MiB": sum(file.bytes for file in held) >> 20,
            # Other programs change this too, so it is not judged.
            "Shmem_growth_MiB": shared_mib() - shared_before,
            "left_behind": left,
            "problems": found + ([] if ended_well else [f"said {[line['event'] for line in complaints]}"]),
        }
