"""Long runs: many faults, and none."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil

from phalanx.bench.deployment import Deployment, Server, wait_for
from phalanx.bench.faults.injection import FaultyDeployment
from phalanx.bench.faults.recover import verdict
from phalanx.bench.faults.setting import Bench, Row, problems
from phalanx.bench.faults.silent.suite import alarms
from phalanx.bench.faults.streams import Streams, long_calls, undisturbed, varied_calls
from phalanx.bench.faults.teardown import strike
from phalanx.bench.held_memory import HeldWatch, shared_mib
from phalanx.errors import PhalanxError
from phalanx.scheduler.group.restarts import PROVEN_AFTER_STEPS

_SOAK_FAULTS = {"kill": 8, "exception": 6, "device-error": 3, "freeze": 2, "hang-gil": 1}
"""With their weights."""
SOAK_CALLS = [call for first in (1, 2) for call in long_calls(4, shared=200, own=180, max_tokens=100, first=first)]
SOAK_FLAGS = "--num-gpu-blocks-override", 128, "--max-model-len", 512
_BUSY_LOOPS = 4
_PAUSE_S = 10


def soak(bench: Bench) -> Iterator[Row]:
    """The streams need more than the cache holds, so they preempt and evict each other throughout."""
    rng, runs = random.Random(bench.setting.seed), bench.setting.runs or 100
    with FaultyDeployment() as deployment, HeldWatch() as watch:
        server = deployment.serve(bench.model, "-tp", bench.size, "--standby", 1, *SOAK_FLAGS)
        server.wait_serving()
        judge = undisturbed(server, SOAK_CALLS)
        struck: Counter[str] = Counter()
        watch.look(deployment.processes())
        first_held = _held(watch)
        with Streams(server, SOAK_CALLS, repeat=True) as streams:
            for done in range(1, runs + 1):
                (fault,) = rng.choices(list(_SOAK_FAULTS), list(_SOAK_FAULTS.values()))
                epoch, rank = server.status()["epoch"], rng.randrange(bench.size)
                time.sleep(rng.uniform(0, 0.2))
                strike(deployment, server, fault, rank)
                struck[f"{fault} at rank {rank}"] += 1
                wait_for_progress(server, epoch + 1, len(SOAK_CALLS))
                watch.look(deployment.processes())
                if done % max(1, runs // 5) == 0:
                    yield {"faults": done, **_usages(server), **_held_once(watch, first_held)}
            counts = judge(streams.finish())
        status, resumed = server.status(), server.log(lifecycle="resume")
        yield {
            "faults": dict(sorted(struck.items())),
            "preemptions": status["preemptions"],
            **{name: sum(line[name] for line in resumed) for name in ("kept_tokens", "recomputed_tokens")},
            **verdict(counts, one_epoch_a_fault=status["epoch"] == runs + 1, without_false_alarms=not alarms(server)),
        }


def _held(watch: HeldWatch) -> dict[str, int]:
    files = watch.alive()
    return {"files": len(files), "MiB": sum(file.bytes for file in files) >> 20}


def _held_once(watch: HeldWatch, first: dict[str, int]) -> Row:
    def is_no_more() -> bool:
        return all(count <= first[name] for name, count in _held(watch).items())

    # A set that has just been replaced takes a moment to leave every holder.
    with contextlib.suppress(PhalanxError):
        wait_for(is_no_more, "old weights to be freed", timeout_s=10, every_s=0.5)
    return {"held": _held(watch), "Shmem_MiB": shared_mib(), "problems": problems(held_once=is_no_more())}


def _usages(server: Server) -> Row:
    """Services live through every epoch. Workers come and go, so theirs is the most of any."""
    server.wait_serving(standbys=1)
    services = (scheduler := psutil.Process(server.pid)).children()
    kinds = {"scheduler": [scheduler], "service": services, "worker": [w for s in services for w in s.children()]}
    usages = {kind: [usage(process) for process in processes] for kind, processes in kinds.items()}
    files = [fd for fd in Path(f"/proc/{server.pid}/fd").iterdir() if "phalanx-mirror" in os.path.realpath(fd)]
    most = {kind: {name: max(each[name] for each in found) for name in found[0]} for kind, found in usages.items()}
    return {**most, "mirror_MiB": sum(512 * file.stat().st_blocks for file in files) / 2**20}


def wait_for_progress(server: Server, epoch: int, streams: int) -> None:
    """Enough that the next fault does not count against --max-restarts, or against a request."""
    enough = server.wait_serving(epoch)["generated_tokens"] + streams * PROVEN_AFTER_STEPS
    server.wait_status(lambda status: status["generated_tokens"] >= enough, "tokens")


def usage(process: psutil.Process) -> dict[str, int]:
    return {"MiB": process.memory_info().rss >> 20, "threads": process.num_threads(), "fds": process.num_fds()}


def calm(bench: Bench) -> Iterator[Row]:
    """Nothing is wrong, so any teardown or alarm is a false one."""
    calls = varied_calls(16, max_tokens=32)
    with Deployment() as deployment:
        server = deployment.serve(bench.model, "-tp", bench.size)
        server.wait_serving()
        judge = undisturbed(server, calls)
        with server.client() as client:
            info = client.model_info()
        spin = f"import time\nend = time.time() + {bench.setting.duration_s + 60}\nwhile time.time() < end: pass"
        loops = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(_BUSY_LOOPS)]
        try:
            with Streams(server, calls, repeat=True) as streams, server.client() as client:
                end = time.monotonic() + bench.setting.duration_s
                while time.monotonic() < end:
                    client.generate(random.choices(range(info.vocab_size), k=info.max_model_len // 8), max_tokens=1)
                yield _calm_row(
                    f"{bench.setting.duration_s:g} s beside {_BUSY_LOOPS} busy loops", server, judge(streams.finish())
                )
        finally:
            for loop in loops:
                loop.kill()
                loop.wait()

        with Streams(server, calls, repeat=True) as streams:
            streams.wait_for_tokens(2)
            pause_s = min(_PAUSE_S, 2 * bench.setting.duration_s)
            deployment.signal_all(signal.SIGSTOP)
            time.sleep(pause_s)
            deployment.signal_all(signal.SIGCONT)
            time.sleep(3)
            yield _calm_row(f"every process paused for {pause_s:g} s", server, judge(streams.finish()))


def _calm_row(case: str, server: Server, counts: dict[str, int]) -> Row:
    status, raised = server.status(), [line["cause"] for line in alarms(server)]
    teardowns, is_marked = status["epoch"] - 1, any(shard.get("slow") for shard in status["shards"])
    return {
        "case": case,
        "teardowns": teardowns,
        "canaries": status["checks"]["canaries_passed"],
        "alarms": raised,
        **verdict(counts, left_alone=not teardowns, without_false_alarms=not (raised or is_marked)),
    }
