"""Breaks replicas, schedulers and the KV store at random under mixed load, and compares every answer."""

import contextlib
import itertools
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from phalanx.bench.deployment import Deployment
from phalanx.bench.faults.teardown import logged_at
from phalanx.bench.fleet.replica import ReplicaProcesses, ready_replicas
from phalanx.shard.service.worker_process import WORKER_MODULE_VARIABLE
from tests.fleet import paced_worker
from tests.fleet.calls import KEYS, MODEL, Caller, every_call
from tests.fleet.store_faults import STORE_FAULTS
from tests.valkey import Valkey

_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}
FAULTS = (*(f"{how}-{what}" for how in _SIGNALS for what in ("replica", "scheduler")), *STORE_FAULTS)

_CALLERS = 12
_MOST_TOKENS_BETWEEN = 200
_PATIENCE_S = 200
_STORE_COUNTS = ("fetched_tokens", "written_pages", "rejected_values", "errors", "timeouts")


@dataclass
class Strike:
    fault: str
    replica: str
    time: float


class MixedLoad:
    """Keeps calls open until it is closed. Each answer is compared with `expected`, and none is tried again."""

    def __init__(self, gateway, expected, seed):
        self.calls = {}
        """By request id."""
        self.problems = []
        self._expected = expected
        self._callers = {tenant: Caller(gateway, tenant) for tenant in KEYS}
        self._closing = threading.Event()
        self._threads = [
            threading.Thread(target=self._run, args=(index, random.Random(f"{seed} {index}")), daemon=True)
            for index in range(_CALLERS)
        ]
        for thread in self._threads:
            thread.start()

    def wind_down(self):
        """Begins no more calls, and says whether the last has ended."""
        self._closing.set()
        return not any(thread.is_alive() for thread in self._threads)

    def close(self):
        self._closing.set()
        for caller in self._callers.values():
            caller.close()

    def _run(self, index, rng):
        for count in itertools.count():
            if self._closing.is_set():
                return
            call = self.calls[name := f"caller{index}.call{count}"] = rng.choice(list(self._expected))
            # Without salts, every replica would soon have all of every call cached, and never ask the store.
            salt = rng.choice([name, name, f"shared{count // 8}"])
            try:
                answer, expected = self._callers[call.tenant].answer(call, name, salt), self._expected[call]
            except Exception as error:
                self.problems.append(f"{name} was lost: {call}: {error!r}")
                return
            for field in answer.keys() | expected.keys():
                if (got := answer.get(field)) != (wanted := expected.get(field)):
                    self.problems.append(f"{name} was changed: {call}: {field} is {got!a}, and not {wanted!a}")


class Drill:
    def __init__(self, deployment, store, model, replicas, seed):
        self.strikes = []
        self.store = store
        self.load = None
        self.rng = random.Random(seed)
        self._ending = {}
        """The processes that each replica waits for, before it is started again."""
        self._past_store_counts = Counter()
        flags = "--device", "cpu", "--threads", 1, "--served-model-name", MODEL, "--kv-store", store.url
        flags += "--num-gpu-blocks-override", 1024, "--max-model-len", 2048, "--drain-timeout", 5
        # Two fetch whatever the store has, so that hits do not depend on this machine's speed. The rest choose.
        self._replicas = [
            ReplicaProcesses(deployment, model, 1, flags + ("--kv-store-timeout", 3) * (index < 2))
            for index in range(replicas)
        ]
        self.gateway = deployment.gateway([each.address for each in self._replicas], "--replica-timeout", 1)
        self.wait(lambda: len(ready_replicas(self.gateway.wait_status(bool, "starting"))) == replicas, "every replica")
        self.expected = self._run_undisturbed()
        self.load = MixedLoad(self.gateway, self.expected, seed)

    def strike(self, fault, spares=1):
        """Waits until a replica has streams, and `spares` others are ready. It does not wait for a restart."""
        if fault in STORE_FAULTS:
            # A fault of the store shows only in streams that move meanwhile.
            with STORE_FAULTS[fault](self):
                self._break_replica(fault, "freeze", "scheduler", spares)
        else:
            self._break_replica(fault, *fault.split("-"), spares)

    def wait(self, condition, what):
        """Meanwhile it does a supervisor's work, and stops at the first wrong answer."""

        def check():
            self._supervise()
            assert not (self.load and self.load.problems), "\n".join(self.load.problems[:5])
            time.sleep(0.08)
            return condition()

        return self.gateway.wait_for(check, what, _PATIENCE_S)

    def finish(self):
        """Every call ends, and no replica is left with a request that has moved away."""
        self.wait(self.load.wind_down, "the last calls")
        ready = ready_replicas(self.gateway.status())
        for replica in (each.scheduler for each in self._replicas if each.address in ready):
            replica.wait_status(lambda status: not any(status["requests"].values()), "becoming idle", _PATIENCE_S)

    def moves(self):
        """For each completion that left a replica with some output, its call and the strike that it fled."""
        found = []
        for line in self.gateway.log(event="Moving a stream"):
            earlier = [
                each for each in self.strikes if each.replica == line["replica"] and each.time <= logged_at(line)
            ]
            if earlier and line["tokens"]:
                found.append((self.load.calls[line["request_id"]], earlier[-1]))
        return found

    def store_counts(self):
        """Of all schedulers so far."""
        ready = ready_replicas(self.gateway.status())
        now = [_store_counts(each) for each in self._replicas if each.address in ready]
        return sum(now, self._past_store_counts)

    def report(self):
        moves, struck = self.moves(), Counter(strike.fault for strike in self.strikes)
        lines = [f"{'fault':<18}{'times':>6}{'idle':>6}{'streams moved':>15}"]
        for fault in FAULTS:
            times = [strike.time for _, strike in moves if strike.fault == fault]
            lines.append(f"{fault:<18}{struck[fault]:>6}{struck[fault] - len(set(times)):>6}{len(times):>15}")
        lines.append(f"{len(self.load.calls)} calls, {len(self.strikes)} faults, {len(moves)} streams moved")
        for name in ("api", "feature", "is_stream", "tenant"):
            lines.append(f"Moved, by {name}: {dict(Counter(getattr(call, name) for call, _ in moves))}")
        return "\n".join([*lines, f"The store: {dict(self.store_counts())}"])

    def _run_undisturbed(self):
        """Straight from a replica, so that a gateway which is always wrong does not agree with itself."""
        calls = every_call()
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(calls)) as pool:
            replica = self._replicas[0].scheduler
            callers = {tenant: stack.enter_context(contextlib.closing(Caller(replica, tenant))) for tenant in KEYS}
            answers = pool.map(lambda call: callers[call.tenant].answer(call, "undisturbed", "undisturbed"), calls)
            return dict(zip(calls, answers, strict=True))

    def _break_replica(self, fault, how, what, spares):
        # In tokens and not in time, so that calls get as far between faults on a slow machine.
        tokens = self.gateway.status()["generated_tokens"] + self.rng.randrange(_MOST_TOKENS_BETWEEN)
        self.wait(lambda: self.gateway.status()["generated_tokens"] >= tokens, "more tokens")
        victim = self.rng.choice(self.wait(lambda: self._busy_replicas(spares), "a replica with streams"))
        if how != "freeze":
            self._past_store_counts += _store_counts(victim)
            self._ending[victim] = victim.processes if what == "replica" else [victim.scheduler]
        self.strikes.append(Strike(fault, victim.address, time.time()))
        if what == "replica":
            victim.signal_all(_SIGNALS[how])
        else:
            victim.scheduler.popen.send_signal(_SIGNALS[how])
        self.wait(lambda: victim.address not in ready_replicas(self.gateway.status()), f"the gateway to notice {fault}")
        if how == "freeze":
            # It wakes with requests that have moved, and must not be heard on them.
            time.sleep(self.rng.uniform(0, 0.3))
            victim.signal_all(signal.SIGCONT)

    def _busy_replicas(self, spares):
        ready = ready_replicas(status := self.gateway.status())
        busy = {replica["address"] for replica in status["replicas"] if replica["streams"] >= 3}
        return [each for each in self._replicas if each.address in ready & busy and len(ready) > spares]

    def _supervise(self):
        for replica in self._replicas:
            ending = self._ending.get(replica, [])
            for process in replica.processes:
                assert process in ending or process.popen.poll() is None, f"It exited unasked: {process.complaints()}"
            if ending and all(process.popen.poll() is not None for process in ending):
                del self._ending[replica]
                replica.restart()


def _store_counts(replica):
    counts = replica.scheduler.status()["kv_store"]
    return Counter({name: counts[name] for name in _STORE_COUNTS})


@contextlib.contextmanager
def running(model, replicas, seed):
    variables = {
        WORKER_MODULE_VARIABLE: paced_worker.__name__,
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "PHALANX_API_KEY": " ".join(f"{tenant}: {key}" for tenant, key in KEYS.items()),
        "PHALANX_KV_STORE_SECRET": "the-secret-of-the-drill",
    }
    with (
        Valkey("--maxmemory", "16mb", "--maxmemory-policy", "allkeys-lru") as store,
        Deployment(variables) as deployment,
    ):
        drill = Drill(deployment, store, model, replicas, seed)
        with contextlib.closing(drill.load):
            yield drill
