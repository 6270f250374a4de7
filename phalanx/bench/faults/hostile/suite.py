"""Runs every case at once against one server, beside ordinary streams and a kill, and ends it with SIGHUP."""

import functools
import http.client
import resource
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil

from phalanx.bench.deployment import Deployment, Server
from phalanx.bench.faults.hostile import cases
from phalanx.bench.faults.hostile.cases import Scene
from phalanx.bench.faults.hostile.model import write_model
from phalanx.bench.faults.hostile.target import HostileTarget, WrongResult, expect
from phalanx.bench.faults.hostile.watch import Watch
from phalanx.bench.faults.setting import Bench, Row, Setting, problems
from phalanx.bench.faults.streams import Streams, undisturbed, varied_calls
from phalanx.bench.faults.teardown import logged_at
from phalanx.errors import ConfigError, PhalanxError

FAULTS = tuple(cases.CASES)

_LIVE_S = 1
_PROMPT_S = 20
"""The longest wait of a prompt case, apart from the recovery."""
_WIND_DOWN_S = 30
_MIB = 1 << 20
_SCHEDULER_GROWTH_BYTES, _TOTAL_GROWTH_BYTES = 512 * _MIB, 2560 * _MIB
_REPORT_BYTES = _LOG_BYTES = 4 * _MIB

_ORDINARY = varied_calls(4, max_tokens=32)
_DRAINED = varied_calls(1, max_tokens=3000)
# The queue has room for all the cases, so that none is refused for another's sake.
_FLAGS = ("--load-format", "dummy", "--device", "cpu", "--max-queued-requests", 8192, "--drain-timeout", 50)
_LIMITED = ("sh", "-c", f'ulimit -n {cases.DESCRIPTORS} && exec "$@"', "sh")

Outcome = tuple[Row, float]
"""A case's row, and when it began."""


def table(bench: Bench) -> Iterator[Row]:
    _allow_descriptors(2 * cases.IDLE_CONNECTIONS + 256)
    with Deployment({"PHALANX_API_KEY": secrets.token_hex(16)}) as deployment:
        server = deployment.serve(write_model(deployment.folder / "model"), "-tp", bench.size, *_FLAGS, prefix=_LIMITED)
        server.wait_serving()
        judge = undisturbed(server, _ORDINARY + _DRAINED)

        def unchanged(streams: Streams) -> str:
            counts = judge(streams.finish(_WIND_DOWN_S))
            expect(not counts["failed"] and not counts["changed"], str(counts))
            return f"{counts['requests']} unchanged"

        with Watch(deployment, server) as watch, Streams(server, _ORDINARY, repeat=True) as streams:
            streams.wait_for_tokens()
            yield from _storm(server, bench.setting)
            yield _attempt("ordinary-streams", lambda: unchanged(streams))[0]
        yield from _aftermath(deployment, server, watch)
        yield _attempt("sighup", lambda: _hang_up(server, unchanged))[0]


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < count:
        raise ConfigError(f"The hostile suite opens {count:,} files, and the limit is {hard:,}; raise `ulimit -Hn`.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))


def _storm(server: Server, setting: Setting) -> Iterator[Row]:
    service = psutil.Process(psutil.Process(server.worker(1)).ppid())
    chosen = {name: case for name, case in cases.CASES.items() if setting.wants(name)}
    chosen["kill-service"] = functools.partial(cases.kill_service, service=service)
    with ThreadPoolExecutor(len(chosen)) as pool:
        scene = Scene(HostileTarget(server, time.time() + setting.patience_s))
        # The rest arrive at a server whose batch and ports are full.
        first = {"greedy-call": scene.crowded, "idle-connections": scene.flooded}
        runs = {}
        try:
            for name, case in chosen.items():
                runs[name] = pool.submit(_attempt, name, functools.partial(case, scene))
                if name in first:
                    first[name].wait(setting.patience_s)
            for name in runs.keys() - {"greedy-call"}:
                runs[name].result()
        except BaseException:
            # The pool waits for its cases, which end with the server.
            server.popen.kill()
            raise
        finally:
            scene.over.set()

    recoveries = server.log(lifecycle="serve")[1:]
    pause = (scene.killed_at, logged_at(recoveries[0])) if scene.killed_at and recoveries else (0, 0)
    for name, run in runs.items():
        row, began = run.result()
        paused_s = max(0, min(began + row["seconds"], pause[1]) - max(began, pause[0]))
        if name in cases.PROMPT_CASES and row["seconds"] - paused_s > _PROMPT_S:
            row["problems"].append(f"not answered within {_PROMPT_S} s")
        yield row


def _attempt(name: str, case: Callable[[], str]) -> Outcome:
    began, result, found = time.time(), None, []
    try:
        result = case()
    except WrongResult as error:
        found = [str(error)]
    except (OSError, ValueError, http.client.HTTPException, psutil.Error, PhalanxError) as error:
        found = [f"{type(error).__name__}: {error}"]
    return _row(name, result, found) | {"seconds": time.time() - began}, began


def _row(name: str, result: str | None, found: list[str]) -> Row:
    return {"case": name, "seconds": None, "result": result, "problems": found}


def _aftermath(deployment: Deployment, server: Server, watch: Watch) -> Iterator[Row]:
    yield _row(
        "live",
        f"{watch.failed_probes} of {watch.probes} failed; slowest {watch.slowest_probe_s:.2f} s",
        problems(always_answered=watch.probes and not watch.failed_probes, quick=watch.slowest_probe_s <= _LIVE_S),
    )
    blamed = [line.get("rank") for line in server.complaints() if "outcome" in line]
    yield _row(
        "teardowns",
        f"{len(blamed)}, blaming ranks {blamed}",
        problems(only_for_the_kill=blamed == [1], still_running=server.popen.poll() is None),
    )
    yield _row(
        "memory",
        f"scheduler +{watch.scheduler_growth // _MIB} MiB; in all +{watch.total_growth // _MIB} MiB",
        problems(
            a_small_scheduler=watch.scheduler_growth <= _SCHEDULER_GROWTH_BYTES,
            small_in_all=watch.total_growth <= _TOTAL_GROWTH_BYTES,
            safe_to_leave_running=not watch.ended_server,
        ),
    )
    files = list(deployment.crash_dir.glob("*"))
    size = sum(path.stat().st_size for path in files)
    yield _row(
        "crash-reports",
        f"{len(files)}, of {size:,} bytes",
        problems(one_whole_report=[path.suffix for path in files] == [".json"], small=size <= _REPORT_BYTES),
    )
    yield _row("log", f"{server.log_bytes():,} bytes", problems(small=server.log_bytes() <= _LOG_BYTES))


def _hang_up(server: Server, unchanged: Callable[[Streams], str]) -> str:
    with Streams(server, _DRAINED) as streams:
        streams.wait_for_tokens(timeout_s=_WIND_DOWN_S)
        server.popen.send_signal(signal.SIGHUP)
        code = server.wait(2 * _WIND_DOWN_S)
        expect(code == 0, f"exit code {code}")
        drains = server.log(lifecycle="drain")
        expect(drains and drains[0]["open_requests"], "no drain of an open request in the log")
        unchanged(streams)
    return "drained"
