"""Puts deploy/compose.yaml through its faults, and prints what was seen as JSON. Takes the model's folder."""

import contextlib
import http.client
import itertools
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

API_KEY, OTHER_KEY = "drill", "bystander"
GATEWAYS, SCHEDULERS = ("gateway-a", "gateway-b"), ("scheduler-a", "scheduler-b")
LONG = {"max_tokens": 1800}


class Drill:
    def __init__(self, stack):
        self.stack = stack
        stack.up()
        self.callers = Callers(stack.hosts["haproxy"].ip, API_KEY)
        self.seen = {"text": "".join(self.callers.http()), "long_text": "".join(self.callers.ours(**LONG))}

    def status(self, name):
        return read_status(f"{self.stack.hosts[name].ip}:8000", 30, API_KEY)

    def shown_to(self, key):
        """The status and the metrics of a gateway and of the replicas, which have the same keys."""
        texts = []
        for name, path in itertools.product(("gateway-b", *SCHEDULERS), ("/status", "/metrics")):
            with contextlib.closing(http.client.HTTPConnection(self.stack.hosts[name].ip, 8000, timeout=30)) as server:
                server.request("GET", path, headers={"authorization": f"Bearer {key}"})
                texts.append(server.getresponse().read().decode())
        return texts

    def secrets(self):
        files = [*self.stack.volume("secrets").iterdir(), *self.stack.volume("valkey-password").iterdir()]
        return {path.name: path.read_text() for path in files}

    def run(self):
        self.seen["secrets"] = self.secrets()
        self.seen["buffers"] = self.buffers()
        self.seen["cancelled"] = [kind for kind in KINDS if self.cancels(kind)]
        self.seen["store"] = self.written_to_store()
        for fault in (self.lose_shards, self.restart, self.freeze, self.kill_gateway):
            self.under_load(fault)
        self.seen["shown"] = {key: self.shown_to(key) for key in (API_KEY, OTHER_KEY)}
        self.seen["buffers_after"] = self.buffers()
        self.seen["secrets_after"] = self.secrets()
        self.seen["crash_reports"] = len(list(self.stack.volume("crashes").glob("crash-*.json")))
        self.under_load(self.kill_scheduler_and_store)
        return self.seen

    def under_load(self, fault):
        self.wait_for_all()
        with self.long_streams() as streams, Load(self.callers) as load:
            facts = fault(streams)
        ends = [stream.result() for stream in streams]
        self.seen[fault.__name__] = {**facts, "streams": ends, "requests": list(map(asdict, load.requests))}

    def wait_for_all(self):
        """Until each gateway has both replicas, and the balancer uses both gateways."""
        before = {name: self.status(name)["generated_tokens"] for name in GATEWAYS}

        def is_whole(status, count):
            return status["generated_tokens"] > count and {each["state"] for each in status["replicas"]} == {"ready"}

        def all_are_used():
            list(self.callers.http(max_tokens=1))
            return all(is_whole(self.status(name), count) for name, count in before.items())

        wait_for(all_are_used, "requests on both gateways", 60, every_s=0.1)

    def written_to_store(self):
        def written():
            stores = [self.status(name)["kv_store"] for name in SCHEDULERS]
            return next((store for store in stores if store["written_pages"]), None)

        return wait_for(written, "pages in the store", every_s=0.2)

    def buffers(self):
        """The inodes of the shared buffers that each shard has mapped."""

        def mapped(process):
            with open(f"/proc/{process.pid}/maps") as maps:
                return {line.split()[4] for line in maps if "memfd:phalanx-exchange" in line}

        shards = [name for name in self.stack.services if name.startswith("shard-")]
        return {name: sorted(set().union(*map(mapped, self.stack.processes(name)))) for name in shards}

    def cancels(self, kind):
        before = sum(self.status(name)["generated_tokens"] for name in SCHEDULERS)
        with contextlib.closing(getattr(self.callers, kind)(max_tokens=5000)) as stream:
            next(stream)
        wait_for(lambda: not any(self.status(name)["requests"]["running"] for name in SCHEDULERS), "idle replicas")
        return sum(self.status(name)["generated_tokens"] for name in SCHEDULERS) - before < 5000

    @contextlib.contextmanager
    def long_streams(self):
        """Opens two of each kind, one after the other, so that the balancer puts some on each gateway."""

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
            assert all(self.status(name)["requests"]["running"] for name in GATEWAYS)
            yield futures

    def lose_shards(self, _):
        self.stack.signal("shard-b1", signal.SIGSTOP)
        self.stack.kill("shard-a0")
        self.wait_for_size(1)
        self.stack.signal("shard-b1", signal.SIGCONT)
        self.stack.up("shard-a0")
        return {"statuses": self.wait_for_size(2)}

    def wait_for_size(self, size):
        def have_size():
            statuses = list(map(self.status, SCHEDULERS))
            return all(each["state"] == "serving" and len(each["shards"]) == size for each in statuses) and statuses

        return wait_for(have_size, f"replicas of {size} shards", every_s=0.2)

    def restart(self, _):
        """A turn of each loop of a rolling restart. The gateway drains meanwhile, which saves time."""
        self.stack.running["gateway-a"].popen.terminate()
        codes = self.stack.stop("shard-a0", "shard-a1", "scheduler-a")
        self.stack.start("scheduler-a")
        # A second signal would end its drain.
        codes["gateway-a"] = self.stack.remove("gateway-a")
        self.stack.up("gateway-a")
        self.wait_for_size(2)
        return {"codes": codes}

    def freeze(self, streams):
        """A gateway, and a scheduler that has streams of the other gateway."""
        self.stack.signal(scheduler := self.busiest_for("gateway-a"), signal.SIGSTOP)
        self.stack.signal("gateway-b", signal.SIGSTOP)
        # Only the balancer can end those on the frozen gateway.
        left = wait(streams, 60).not_done
        for name in (scheduler, "gateway-b"):
            self.stack.signal(name, signal.SIGCONT)
        return {"left": len(left), "moves": self.status("gateway-a")["moves"]}

    def kill_gateway(self, _):
        self.stack.kill("gateway-a")
        killed_at = time.time()
        self.stack.up("gateway-a")
        self.wait_for_all()
        return {"killed_at": killed_at}

    def kill_scheduler_and_store(self, streams):
        self.stack.kill(self.busiest_for("gateway-a"))
        self.stack.kill("valkey")
        wait(streams)
        return {"moves": self.status("gateway-a")["moves"]}

    def busiest_for(self, gateway):
        return max(self.status(gateway)["replicas"], key=lambda each: each["streams"])["address"].partition(":")[0]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if network := isolate():
        with Deployment() as deployment:
            variables = {"PHALANX_MODEL": sys.argv[1], "PHALANX_API_KEY": f"alice: {API_KEY} bob: {OTHER_KEY}"}
            stack = Stack(read_compose("compose.yaml", deployment.folder, **variables), network, deployment)
            try:
                print(json.dumps(Drill(stack).run()))
            finally:
                for log in deployment.folder.glob("*.log"):
                    print(log.name, log.read_text()[-2000:], file=sys.stderr)
    else:
        print("null")
