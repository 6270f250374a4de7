"""Puts deploy/compose.yaml through its faults, and prints what was seen as JSON. Takes the model's folder."""

import contextlib
import json
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict

from phalanx.bench.deployment import Deployment, wait_for
from phalanx.bench.faults.network import isolate
from phalanx.net.status import read_status
from tests.deploy.compose_load import KINDS, Callers, Load
from tests.deploy.compose_stack import Stack, read_compose

API_KEY = "drill"
LONG = {"max_tokens": 600}


class Drill:
    def __init__(self, stack):
        self.stack = stack
        stack.up()
        self.callers = Callers(stack.hosts["haproxy"].ip, API_KEY)
        self.seen = {"text": "".join(self.callers.http()), "long_text": "".join(self.callers.ours(**LONG))}

    def status(self, replica):
        return read_status(f"{self.stack.hosts[f'scheduler-{replica}'].ip}:8000", 30, API_KEY)

    def run(self):
        self.seen["secret"] = (self.stack.volume("secrets") / "shard").read_text()
        self.seen["buffers"] = self.buffers()
        self.seen["cancelled"] = [kind for kind in KINDS if self.cancels(kind)]
        for fault in (self.kill_shard, self.freeze_shard, self.restart_replicas, self.freeze_scheduler):
            self.under_load(fault)
        self.seen["buffers_after"] = self.buffers()
        self.seen["secret_after"] = (self.stack.volume("secrets") / "shard").read_text()
        self.seen["crash_reports"] = len(list(self.stack.volume("crashes").glob("crash-*.json")))
        self.under_load(self.kill_scheduler)
        return self.seen

    def under_load(self, fault):
        self.wait_for_both_replicas()
        with self.long_streams() as streams, Load(self.callers) as load:
            facts = fault(streams)
        ends = [stream.result() for stream in streams]
        self.seen[fault.__name__] = {**facts, "streams": ends, "requests": list(map(asdict, load.requests))}

    def wait_for_both_replicas(self):
        """Until the balancer uses both."""
        before = {replica: self.status(replica)["generated_tokens"] for replica in "ab"}

        def both_were_used():
            list(self.callers.http(max_tokens=1))
            return all(self.status(replica)["generated_tokens"] > count for replica, count in before.items())

        wait_for(both_were_used, "requests on both replicas", 20, every_s=0.1)

    def buffers(self):
        """The inodes of the shared buffers that each shard has mapped."""

        def mapped(process):
            with open(f"/proc/{process.pid}/maps") as maps:
                return {line.split()[4] for line in maps if "memfd:phalanx-exchange" in line}

        shards = [name for name in self.stack.services if name.startswith("shard-")]
        return {name: sorted(set().union(*map(mapped, self.stack.processes(name)))) for name in shards}

    def cancels(self, kind):
        before = sum(self.status(replica)["generated_tokens"] for replica in "ab")
        with contextlib.closing(getattr(self.callers, kind)(max_tokens=5000)) as stream:
            next(stream)
        wait_for(lambda: not any(self.status(replica)["requests"]["running"] for replica in "ab"), "idle replicas")
        return sum(self.status(replica)["generated_tokens"] for replica in "ab") - before < 5000

    @contextlib.contextmanager
    def long_streams(self):
        """Opens two of each kind, one after the other, so that the balancer puts some on each replica."""

        def finish(kind, first, stream):
            try:
                return {"kind": kind, "text": first + "".join(stream), "error": ""}
            except Exception as error:
                return {"kind": kind, "text": "", "error": repr(error)}

        futures = []
        with ThreadPoolExecutor(2 * len(KINDS)) as pool:
            for kind in sorted(2 * KINDS):
                stream = getattr(self.callers, kind)(**LONG)
                futures.append(pool.submit(finish, kind, next(stream), stream))
            assert all(self.status(replica)["requests"]["running"] for replica in "ab")
            yield futures

    def kill_shard(self, _):
        self.stack.kill("shard-a0")
        self.wait_for_size("a", 1)
        self.stack.up("shard-a0", "scheduler-a")
        return {"status": self.wait_for_size("a", 2)}

    def freeze_shard(self, _):
        self.stack.signal("shard-b1", signal.SIGSTOP)
        wait_for(lambda: self.status("b")["last_fault"], "the fault", every_s=0.2)
        self.wait_for_size("b", 1)
        self.stack.signal("shard-b1", signal.SIGCONT)
        self.stack.up("scheduler-b")
        return {"status": self.wait_for_size("b", 2)}

    def wait_for_size(self, replica, size):
        def has_size():
            status = self.status(replica)
            return status["state"] == "serving" and len(status["shards"]) == size and status

        return wait_for(has_size, f"replica {replica} with {size} shards", every_s=0.2)

    def restart_replicas(self, _):
        codes = {}
        for replica in "ab":
            codes |= self.stack.stop(f"shard-{replica}0", f"shard-{replica}1", f"scheduler-{replica}")
            self.stack.up(f"scheduler-{replica}")
        return {"codes": codes}

    def freeze_scheduler(self, streams):
        self.stack.signal("scheduler-b", signal.SIGSTOP)
        # Only the balancer can end those on the frozen one.
        wait(streams, 20)
        was_cut = any(stream.done() and stream.result()["error"] for stream in streams)
        self.stack.signal("scheduler-b", signal.SIGCONT)
        self.stack.up("scheduler-b")
        return {"was_cut": was_cut}

    def kill_scheduler(self, _):
        self.stack.kill("scheduler-a")
        killed_at = time.time()
        self.stack.up("scheduler-a")
        self.wait_for_both_replicas()
        return {"killed_at": killed_at}


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if network := isolate():
        with Deployment() as deployment:
            variables = {"PHALANX_MODEL": sys.argv[1], "PHALANX_API_KEY": API_KEY}
            stack = Stack(read_compose("compose.yaml", deployment.folder, **variables), network, deployment)
            try:
                print(json.dumps(Drill(stack).run()))
            finally:
                for log in deployment.folder.glob("*.log"):
                    print(log.name, log.read_text()[-2000:], file=sys.stderr)
    else:
        print("null")
