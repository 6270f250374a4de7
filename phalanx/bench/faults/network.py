"""Hosts on a private network. It has no route to anywhere else, and vanishes with the process that made it."""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from phalanx.bench.deployment import wait_for

_ISOLATED = "_PHALANX_ISOLATED"
_UNSHARE = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
_HOSTS = Path("/etc/hosts")
_NOBODY = "02:00:00:00:00:ff"
SHARD_PORT = 50061


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def isolate() -> "Network | None":
    """Runs this command again, from its start, in namespaces of its own. None if this machine does not allow that."""
    if os.environ.get(_ISOLATED) == str(os.getpid()):
        return Network()
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    trial = [*_UNSHARE, "ip", "link", "add", "trial", "type", "bridge"]
    if not all(map(shutil.which, ("unshare", "nsenter"))) or subprocess.run(trial, capture_output=True).returncode:
        return None
    sys.stdout.flush()
    os.execvpe("unshare", [*_UNSHARE, sys.executable, *sys.orig_argv[1:]], {**os.environ, _ISOLATED: str(os.getpid())})


class Host:
    """A network namespace on the bridge."""

    def __init__(self, number: int) -> None:
        self.ip = f"10.77.{number // 250}.{number % 250 + 2}"
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE, process_group=0)
        theirs = f"/proc/{self._holder.pid}/ns/net"
        wait_for(lambda: os.readlink(theirs) != os.readlink("/proc/self/ns/net"), "a namespace", every_s=0.002)
        self.prefix = ["nsenter", f"--net={theirs}"]
        """Runs a command on this host."""
        self._port = f"host{number}"
        _run("ip", "link", "add", self._port, "type", "veth", "peer", "name", "eth0", "netns", self._holder.pid)
        _run("ip", "link", "set", self._port, "master", "eth0", "up")
        _bring_up(self.prefix, self.ip)

    def close(self) -> None:
        _run("ip", "link", "delete", self._port)
        self._holder.communicate()


class Network:
    """This process is on the bridge itself. Hosts are found by name, through an /etc/hosts that only we see."""

    ip = "10.77.0.1"
    prefix: Sequence[str] = ()

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._names = {"localhost": "127.0.0.1"}
        # A bridge otherwise changes its address as ports come and go.
        _run("ip", "link", "add", "eth0", "address", "02:00:00:00:00:01", "type", "bridge")
        _bring_up(self.prefix, self.ip)
        with tempfile.NamedTemporaryFile() as hosts:
            _run("mount", "--bind", hosts.name, _HOSTS)
        self._write_names()

    def new_host(self, name: str) -> Host:
        """It has a new address, also if the name is an old one."""
        host = Host(next(self._numbers))
        self._names[name] = host.ip
        self._write_names()
        return host

    @staticmethod
    def cut(one: "Host | Network", other: "Host | Network") -> None:
        """Packets between the two vanish without an error, as with a pulled cable."""
        for here, there in ((one, other), (other, one)):
            _run(*here.prefix, "ip", "neigh", "replace", there.ip, "lladdr", _NOBODY, "dev", "eth0", "nud", "permanent")

    @staticmethod
    def mend(one: "Host | Network", other: "Host | Network") -> None:
        for here, there in ((one, other), (other, one)):
            _run(*here.prefix, "ip", "neigh", "delete", there.ip, "dev", "eth0")

    def _write_names(self) -> None:
        _HOSTS.write_text("".join(f"{ip} {name}\n" for name, ip in self._names.items()))


def _bring_up(prefix: Sequence[str], ip: str) -> None:
    _run(*prefix, "ip", "address", "add", f"{ip}/16", "dev", "eth0")
    for device in ("lo", "eth0"):
        _run(*prefix, "ip", "link", "set", device, "up")
