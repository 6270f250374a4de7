"""What looking for silent faults costs, as a share of a busy server's time.

Two servers' throughputs differ by more than that cost, and so do one server's from one second to the next. So the
workers time the checks themselves, over whole intervals.
"""

import time
from collections.abc import Iterator

from phalanx.bench.deployment import Deployment
from phalanx.bench.faults.pause import LOADS, rate
from phalanx.bench.faults.setting import Bench, Row, problems
from phalanx.bench.faults.silent import timed_worker
from phalanx.bench.faults.silent.suite import alarms
from phalanx.bench.faults.silent.timed_worker import CHECKS, FOLDER_VARIABLE, read_times
from phalanx.errors import ConfigError
from phalanx.shard.service.worker_process import WORKER_MODULE_VARIABLE

_IN_STEP = "canary", "checksums"
"""All ranks do these at the same moment, so the group loses the slowest rank's time. Other checks' times add up."""
_LONGEST_WAIT_S = 60


def table(bench: Bench) -> Iterator[Row]:
    with Deployment({WORKER_MODULE_VARIABLE: timed_worker.__name__}) as deployment:
        deployment.environment[FOLDER_VARIABLE] = str(deployment.folder)
        server = deployment.serve(bench.model, "-tp", bench.size, "--standby", 0)
        status = server.wait_serving()
        pids, interval_s = [shard["pid"] for shard in status["shards"]], status["checks"]["interval_s"]
        if not interval_s:
            raise ConfigError("The suite `checking` has nothing to time with a --check-interval of 0.")
        for case, load in LOADS.items():
            rate(server, load)
            started, before = time.monotonic(), [read_times(deployment.folder, pid) for pid in pids]
            least_s, took_s, spent = interval_s * (bench.setting.runs or 2), 0.0, dict[str, float]()
            # A canary can come later than its interval.
            while took_s < least_s or not (all(spent.values()) or took_s > least_s + _LONGEST_WAIT_S):
                rate(server, load)
                pairs = [(old, read_times(deployment.folder, pid)) for pid, old in zip(pids, before, strict=True)]
                took_s = time.monotonic() - started
                for check in CHECKS:
                    spent[check] = (max if check in _IN_STEP else sum)([new[check] - old[check] for old, new in pairs])
            yield {
                "case": case,
                "took_s": took_s,
                **{f"{check}_percent": 100 * seconds / took_s for check, seconds in spent.items()},
                "total_percent": 100 * sum(spent.values()) / took_s,
                "problems": problems(checked=all(spent.values()), calm=not alarms(server)),
            }
