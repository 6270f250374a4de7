"""What looking for silent faults costs in throughput.

A turn cannot last many default intervals, because the machine's speed drifts by more than the cost. So three servers
take short turns: one checks nothing, one does only what every step needs, and one also runs the periodic checks, at a
short interval. The cost of those is then scaled to the default interval.
"""

import contextlib
import signal
import statistics
import time
from collections.abc import Iterator

from phalanx.bench import speed
from phalanx.bench.deployment import Deployment, Server
from phalanx.bench.faults.pause import LOADS, rate
from phalanx.bench.faults.setting import Bench, Row, problems
from phalanx.bench.faults.silent import unchecked_worker
from phalanx.bench.faults.silent.suite import alarms
from phalanx.scheduler.config import RecoveryConfig
from phalanx.shard.service.worker_process import WORKER_MODULE_VARIABLE

_SHORT_INTERVAL_S = 2.0
_INTERVALS_S = {"off": 0, "steps": 86_400, "periodic": _SHORT_INTERVAL_S}
_UNCHECKED = {WORKER_MODULE_VARIABLE: unchecked_worker.__name__}
_TURN_S = 2 * _SHORT_INTERVAL_S


def table(bench: Bench) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        servers: dict[str, tuple[Deployment, Server]] = {}
        for name, interval_s in _INTERVALS_S.items():
            deployment = stack.enter_context(Deployment(_UNCHECKED if name == "off" else None))
            server = deployment.serve(bench.model, "-tp", bench.size, "--standby", 0, "--check-interval", interval_s)
            server.wait_serving()
            # A server that waits for its turn must not spend the cores on its checks.
            deployment.signal_all(signal.SIGSTOP)
            servers[name] = deployment, server
        for case, load in LOADS.items():
            rates: dict[str, list[float]] = {name: [] for name in servers}
            canaries, spent_s = 0, 0.0
            for turn in range(max(2, bench.setting.runs or 6)):
                for name in sorted(servers, reverse=bool(turn % 2)):
                    found, passed, took_s = _take_turn(*servers[name], load)
                    rates[name].append(found)
                    if name == "periodic":
                        canaries, spent_s = canaries + passed, spent_s + took_s
            # If the checks came less often than they were asked to, scaling by the flag would flatter them.
            interval_s = max(_SHORT_INTERVAL_S, spent_s / max(canaries, 1))
            scale = interval_s / RecoveryConfig.check_interval_s
            steps = [1 - a / b for a, b in zip(rates["steps"], rates["off"], strict=True)]
            periodic = [1 - a / b for a, b in zip(rates["periodic"], rates["steps"], strict=True)]
            low, median, high = statistics.quantiles(a + scale * b for a, b in zip(steps, periodic, strict=True))
            yield {
                "case": case,
                "turns": len(steps),
                "cost_in_steps": statistics.median(steps),
                "short_interval_s": interval_s,
                "periodic_cost_at_it": statistics.median(periodic),
                "scaled_to_s": float(RecoveryConfig.check_interval_s),
                "scaled_cost": median,
                "quartile_1": low,
                "quartile_3": high,
                "problems": problems(checked=canaries, calm=not any(alarms(each) for _, each in servers.values())),
            }


def _take_turn(deployment: Deployment, server: Server, load: speed.Latency) -> tuple[float, int, float]:
    """Returns the tokens a second, the canaries that passed, and the turn's length."""
    deployment.signal_all(signal.SIGCONT)
    # The checks that fell due while the server was stopped are not this turn's.
    rate(server, load)
    before, started, rates = server.status()["checks"]["canaries_passed"], time.monotonic(), list[float]()
    while (took_s := time.monotonic() - started) < _TURN_S:
        rates.append(rate(server, load))
    passed = server.status()["checks"]["canaries_passed"] - before
    deployment.signal_all(signal.SIGSTOP)
    # Each batch has the same tokens, so this is all tokens over all time. A median would drop the batches with checks.
    return statistics.harmonic_mean(rates), passed, took_s
