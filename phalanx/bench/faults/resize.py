"""A group that shrinks, grows and has its shards replaced under open streams."""

import contextlib
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psutil

from phalanx.bench.deployment import Process, Server, reserve_port
from phalanx.bench.faults.endurance import SOAK_CALLS, SOAK_FLAGS, usage, wait_for_progress
from phalanx.bench.faults.injection import FaultyDeployment
from phalanx.bench.faults.recover import verdict
from phalanx.bench.faults.setting import Bench, Row, problems
from phalanx.bench.faults.streams import Call, Stream, Streams, undisturbed, varied_calls
from phalanx.bench.faults.teardown import logged_at
from phalanx.errors import PhalanxError

_SIZE = 3
_CALLS = varied_calls(16, max_tokens=48)
_FLAGS = "--min-shards", 1, "--grow-after", 0.5


class Replica:
    """A scheduler and shards of its own on loopback, judged against a run on one shard."""

    def __init__(self, deployment: FaultyDeployment, model: str, calls: Sequence[Call], *flags: object) -> None:
        self.deployment = deployment
        self.shards: dict[str, Process] = {}
        addresses = [self.start() for _ in range(_SIZE)]
        alone = deployment.scheduler(model, addresses[:1], *flags)
        alone.wait_serving()
        self.judge: Callable[[Sequence[Stream]], dict[str, int]] = undisturbed(alone, calls)
        alone.popen.terminate()
        alone.wait()
        self.server: Server = deployment.scheduler(model, addresses, *_FLAGS, *flags)
        self.server.wait_serving()

    def start(self, address: str = "") -> str:
        address = address or f"127.0.0.1:{reserve_port()}"
        self.shards[address] = self.deployment.shard(address)
        return address

    def end(self, address: str, how: signal.Signals) -> None:
        (shard := self.shards.pop(address)).popen.send_signal(how)
        shard.wait()

    def members(self) -> list[str]:
        return [shard["address"] for shard in self.server.status()["shards"]]

    def command(self, *words: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-P", "-m", "phalanx", "shards", *words, "--address", self.server.address("grpc")]
        return subprocess.run(command, env=self.deployment.environment, capture_output=True, text=True)

    def replace(self, old: str) -> None:
        for words in ("add", self.start()), ("drain", old):
            if (result := self.command(*words)).returncode:
                raise PhalanxError(result.stderr.strip())
        self.end(old, signal.SIGTERM)

    def wait_size(self, size: int, after_epoch: int = 0) -> dict[str, Any]:
        def holds(status: dict[str, Any]) -> bool:
            return status["state"] == "serving" and len(status["shards"]) == size and status["epoch"] > after_epoch

        return self.server.wait_status(holds, f"serving with {size} shards")


def table(bench: Bench) -> Iterator[Row]:
    for case in filter(bench.setting.wants, CASES):
        with FaultyDeployment() as deployment:
            replica = Replica(deployment, bench.model, _CALLS)
            with Streams(replica.server, _CALLS, repeat=True) as streams:
                streams.wait_for_tokens(2)
                for size, change in CASES[case](replica):
                    yield {"case": case, **_watch(replica, streams, size, change)}
                counts = replica.judge(streams.finish())
            faults = len(deployment.crash_reports())
            is_quiet = case == "loss" or not replica.server.complaints()
            checks = {"only_the_losses_faults": faults == 2 * (case == "loss"), "quiet": is_quiet}
            yield {"case": case, "faults": faults, **verdict(counts, **checks)}


Changes = Iterator[tuple[int, Callable[[], object]]]
"""Each with the size that it leads to."""


def _down_and_up(replica: Replica, how: signal.Signals) -> Changes:
    first, _, last = replica.members()
    yield 2, lambda: replica.end(last, how)
    yield 1, lambda: replica.end(first, how)
    yield 2, lambda: replica.start(first)
    yield 3, lambda: replica.start(last)


def _replace_each(replica: Replica) -> Changes:
    for old in replica.members():
        yield _SIZE, lambda old=old: replica.replace(old)  # type: ignore[misc]


CASES: dict[str, Callable[[Replica], Changes]] = {
    "loss": lambda replica: _down_and_up(replica, signal.SIGKILL),
    "sigterm": lambda replica: _down_and_up(replica, signal.SIGTERM),
    "replace": _replace_each,
}


def _watch(replica: Replica, streams: Streams, size: int, change: Callable[[], object]) -> Row:
    server = replica.server
    before, began_at = server.status(), time.time()
    change()
    epoch = replica.wait_size(size, before["epoch"])["epoch"]
    resumed = server.logged(lifecycle="resume", epoch=epoch)
    wait_for_progress(server, epoch, len(_CALLS))
    # A newcomer's start and load take CPU from the streams, but they are not the pause.
    since = max(began_at, logged_at(server.logged(lifecycle="fence", epoch=epoch)))
    return {
        "shards": f"{len(before['shards'])} to {size}",
        "planned": resumed["planned"],
        "longest_pause_s": max(stream.longest_pause_s(since) for stream in list(streams.all)),
        **{f"{phase}_s": float(seconds) for phase, seconds in resumed["phases_s"].items()},
        **{name: resumed[name] for name in ("kept_tokens", "recomputed_tokens")},
        "problems": problems(one_epoch=epoch == before["epoch"] + 1, all_kept=not resumed["recomputed_tokens"]),
    }


def soak(bench: Bench) -> Iterator[Row]:
    """Shards come and go at random, and half of the changes have a fault in the middle."""
    rng, runs, done = random.Random(bench.setting.seed), bench.setting.runs or 30, Counter[str]()
    with FaultyDeployment() as deployment:
        replica = Replica(deployment, bench.model, SOAK_CALLS, *SOAK_FLAGS, "--shrink-after", 0.2, "--max-restarts", 20)
        server = replica.server
        with Streams(server, SOAK_CALLS, repeat=True) as streams:
            for run in range(1, runs + 1):
                status, victim = server.status(), rng.choice(replica.members())
                how = rng.choice((signal.SIGKILL, signal.SIGTERM))
                done[how.name] += 1
                if rng.random() < 0.5:
                    fault, moment = rng.choice(("kill", "exception")), rng.choice(("load", "join", "restore"))
                    deployment.inject(fault, None, moment)
                    done[f"{fault} in a {moment}"] += 1
                replica.end(victim, how)
                server.wait_serving(status["epoch"] + 1)
                replica.start(victim)
                # Or the holds would double without end.
                while len(replica.members()) < _SIZE:
                    for missing in server.status()["missing"]:
                        replica.command("add", missing["address"])
                wait_for_progress(server, status["epoch"] + 2, len(SOAK_CALLS))
                if run % max(1, runs // 5) == 0:
                    yield {"changes": run, **_usages(replica)}
            counts = replica.judge(streams.finish())
        planned = sum(line["planned"] for line in server.log(lifecycle="resume"))
        totals = {"epochs": server.status()["epoch"], "planned": planned, "faults": len(deployment.crash_reports())}
        yield {"changes": dict(sorted(done.items())), **totals, **verdict(counts)}


def _usages(replica: Replica) -> Row:
    workers: list[dict[str, int]] = []
    for shard in replica.shards.values():
        with contextlib.suppress(psutil.Error):
            workers += map(usage, psutil.Process(shard.pid).children())
    most = {name: max(worker[name] for worker in workers) for name in workers[0]}
    return {"scheduler": usage(psutil.Process(replica.server.pid)), "worker": most}
