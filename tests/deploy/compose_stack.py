"""Runs a compose file without an engine: each service's own command, environment and health check.

Programs come from this machine and volumes are folders. Networks are namespaces, so this needs `network.isolate()`.
"""

import contextlib
import json
import os
import re
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from phalanx.bench.deployment import Process, wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
_ENTRYPOINT = ["tini", "--", sys.executable, "-P", "-m", "phalanx"]


def read_compose(name, folder, **variables):
    """The services as compose understands them. From a copy, which leaves out a developer's own .env."""
    copy = shutil.copytree(DEPLOY, folder / "deploy", ignore=shutil.ignore_patterns(".env"), dirs_exist_ok=True)
    command = ["docker-compose", "-f", copy / name, "config", "--format", "json"]
    done = subprocess.run(command, env={"PATH": PATH, **variables}, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout.replace("$$", "$"))["services"]


class Names:
    """DNS like an engine's: a name lasts as long as its container. HAProxy does not look in /etc/hosts."""

    def __init__(self, ip, folder):
        self.ips = {}
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind((ip, 53))
        (folder / "resolv.conf").write_text(f"nameserver {ip}\n")
        subprocess.run(["mount", "--bind", folder / "resolv.conf", "/etc/resolv.conf"], check=True)
        threading.Thread(target=self._answer, daemon=True).start()

    def _answer(self):
        while True:
            query, asker = self._socket.recvfrom(1500)
            end = query.index(0, 12)
            ip = self.ips.get(query[13:end].decode())
            has_record = bool(ip) and query[end + 1 : end + 3] == b"\0\1"
            header = struct.pack("!5H", 0x8180 if ip else 0x8183, 1, has_record, 0, 0)
            record = struct.pack("!3HIH", 0xC00C, 1, 1, 600, 4) + socket.inet_aton(ip) if has_record else b""
            self._socket.sendto(query[:2] + header + query[12 : end + 5] + record, asker)


class Stack:
    def __init__(self, services, network, deployment):
        self.services = services
        self.running = {}
        self.hosts = {}
        self._network = network
        self._deployment = deployment
        self._names = Names(network.ip, deployment.folder)

    def up(self, *names):
        """Like `up --wait`."""
        for name in names or self.services:
            self.start(name)
        for name in names or list(self.running):
            self.running[name].wait_for(lambda name=name: self.is_healthy(name), f"{name} is healthy")

    def stop(self, *names):
        """Dependents first. Returns the exit codes."""
        codes = {}
        while left := [name for name in names if name not in codes]:
            needed = {other for name in left for other in self.services[name].get("depends_on", ())}
            for name in (batch := [name for name in left if name not in needed]):
                self.running[name].popen.send_signal(signal.Signals[self.services[name].get("stop_signal", "SIGTERM")])
            codes |= {name: self.remove(name) for name in batch}
        return codes

    def kill(self, name):
        ends = [os.pidfd_open(process.pid) for process in self.processes(name)]
        self.signal(name, signal.SIGKILL)
        # As with an engine, the network goes only when their sockets are closed.
        for end in ends:
            select.select([end], [], [], 60)
            os.close(end)
        self.remove(name)

    def signal(self, name, number):
        """To every process of the container."""
        for process in self.processes(name):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def processes(self, name):
        found = []
        for process in self._deployment.processes():
            with contextlib.suppress(psutil.Error):
                found += [process] * (process.environ().get("SERVICE") == name)
        # Valkey writes its title over its environment.
        if not found and (first := self.running.get(name)) and first.popen.poll() is None:
            found.append(psutil.Process(first.pid))
        return found

    def is_healthy(self, name):
        kind, *command = self.services[name].get("healthcheck", {}).get("test") or ["NONE"]
        if kind == "NONE":
            return True
        command = [self._localised(name, word) for word in command]
        environment = self._environment(name) | {"SERVICE": ""}
        if subprocess.run([*self._prefix(name), *command], env=environment, capture_output=True).returncode:
            # Each try costs a start of Python.
            time.sleep(1.5)
            return False
        return True

    def volume(self, name):
        (folder := self._deployment.folder / "volumes" / name).mkdir(parents=True, exist_ok=True)
        return folder

    def start(self, name):
        """Like `up`, which does not wait."""
        if name in self.running:
            return
        service = self.services[name]
        for other, how in service.get("depends_on", {}).items():
            self.start(other)
            if how["condition"] == "service_completed_successfully":
                assert self.remove(other) == 0
        if not service.get("network_mode", "").startswith("service:"):
            self.hosts[name] = self._network.new_host(name)
            self._names.ips[name] = self.hosts[name].ip
        entrypoint = service.get("entrypoint") or (_ENTRYPOINT if "build" in service else [])
        command = [self._localised(name, word) for word in [*entrypoint, *(service.get("command") or [])]]
        log = self._deployment.folder / f"{name}.log"
        self.running[name] = Process([*self._prefix(name), *command], self._environment(name), log)

    def remove(self, name):
        """Waits for its exit, and returns the code."""
        code = self.running.pop(name).wait()
        wait_for(lambda: not self.processes(name), f"the end of {name}", every_s=0.2)
        if host := self.hosts.pop(name, None):
            del self._names.ips[name]
            host.close()
        return code

    def _prefix(self, name):
        return self.hosts[self.services[name].get("network_mode", "").partition("service:")[2] or name].prefix

    def _environment(self, name):
        image = {"HF_HOME": "/models", "PHALANX_CRASH_DIR": "/crashes", "PHALANX_KERNEL_CACHE": "/kernels"}
        given = image | {key: value for key, value in self.services[name].get("environment", {}).items() if value}
        kept = {key: value for key, value in self._deployment.environment.items() if key.startswith(("_", "PYTHON"))}
        # tini is not process 1 here.
        ours = {"PATH": PATH, "SERVICE": name, "TINI_SUBREAPER": "1"}
        return kept | ours | {key: self._localised(name, value) for key, value in given.items()}

    def _localised(self, name, text):
        """With the path of each of the service's mounts replaced by where it is here."""
        for mount in self.services[name].get("volumes", ()):
            source = mount["source"] if mount["type"] == "bind" else self.volume(mount["source"])
            text = re.sub(rf"(?<!\S){re.escape(mount['target'])}", str(source), text)
        return text
