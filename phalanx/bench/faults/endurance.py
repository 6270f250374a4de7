"""Long runs: many faults, and none."""

import random
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator

import psutil

from phalanx.bench.deployment import Deployment, Server
from phalanx.bench.faults.injection import FaultyDeployment
from phalanx.bench.faults.recover import verdict
from phalanx.bench.faults.setting import Bench, Row
from phalanx.bench.faults.streams import Streams, undisturbed, varied_calls
from phalanx.bench.faults.teardown import strike
from phalanx.scheduler.group.restarts import PROVEN_AFTER_STEPS

_SOAK_FAULTS = {"kill": 8, "exception": 6, "device-error": 3, "freeze": 2, "hang-gil": 1}
"""With their weights."""
_BUSY_LOOPS = 4
_PAUSE_S = 10


def soak(bench: Bench) -> Iterator[Row]:
    """Rank 0's worker only ever throws, so that one process lives through every epoch and its growth can be seen."""
    rng, runs, calls = random.Random(bench.setting.seed), bench.setting.runs or 100, varied_calls(8, max_tokens=24)
    with FaultyDeployment() as deployment:
        server = deployment.serve(bench.model, "-tp", bench.size, "--standby", 1)
        server.wait_serving()
        judge = undisturbed(server, calls)
        survivor = psutil.Process(server.worker(0))
        watched = {
            "scheduler": psutil.Process(server.pid),
            "service": psutil.Process(survivor.ppid()),
            "worker": survivor,
        }
        struck: Counter[str] = Counter()
        with Streams(server, calls, repeat=True) as streams:
            for done in range(1, runs + 1):
                (fault,) = rng.choices(list(_SOAK_FAULTS), list(_SOAK_FAULTS.values()))
                epoch = server.status()["epoch"]
                time.sleep(rng.uniform(0, 1))
                strike(deployment, server, fault, rng.randrange(0 if fault == "exception" else 1, bench.size))
                struck[fault] += 1
                _wait_for_progress(server, epoch + 1, len(calls))
                if done % max(1, runs // 5) == 0:
                    yield {"faults": done, **{name: _usage(process) for name, process in watched.items()}}
            counts = judge(streams.finish())
        yield {"faults": dict(struck), **verdict(counts, one_epoch_a_fault=server.status()["epoch"] == runs + 1)}


def _wait_for_progress(server: Server, epoch: int, streams: int) -> None:
    """Enough that the next fault does not count against --max-restarts, or against a request."""
    enough = server.wait_serving(epoch)["generated_tokens"] + streams * PROVEN_AFTER_STEPS
    server.wait_status(lambda status: status["generated_tokens"] >= enough, "tokens")


def _usage(process: psutil.Process) -> dict[str, int]:
    return {"MiB": process.memory_info().rss >> 20, "threads": process.num_threads(), "fds": process.num_fds()}


def calm(bench: Bench) -> Iterator[Row]:
    """Nothing is wrong, so any teardown is a false one."""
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
    teardowns = server.status()["epoch"] - 1
    return {"case": case, "teardowns": teardowns, **verdict(counts, left_alone=not teardowns)}
