"""The gateway's flags, and how it finds its replicas."""

import asyncio
import socket
import threading

import pytest

from phalanx.cli import Parser, gateway
from phalanx.errors import ConfigError
from phalanx.gateway.config import FleetConfig
from phalanx.gateway.discovery import Discovery, look_up


def config(line):
    gateway.add_arguments(parser := Parser())
    return gateway.read_config(parser.parse_args(line.split()))


def test_flags_come_from_the_line_and_the_environment_but_a_schedulers_own_are_not_read(monkeypatch, tmp_path):
    (keys := tmp_path / "keys").write_text("alice: sesame\n")
    monkeypatch.setenv("PHALANX_REPLICAS", "a:1, dns:///b:2")
    monkeypatch.setenv("PHALANX_DRAIN_TIMEOUT", "7")
    monkeypatch.setenv("PHALANX_SHARD_SECRET_FILE", str(tmp_path / "absent"))
    found = config(f"--api-key-file {keys} --max_queued_requests 1k --replica-api-key hidden")
    assert found.fleet.targets == ["a:1", "dns:///b:2"]
    assert (found.calls.drain_timeout_s, found.calls.max_queued_requests) == (7, 1000)
    assert (found.server.api_key, found.server.watched_key_file) == (("alice:", "sesame"), str(keys))
    assert "hidden" not in repr(found)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("", "Name the replicas"),
        ("--replicas a", "'a' is not an address"),
        ("--replicas http://a:1", "is not an address"),
        ("--replicas dns:///a:0", "name the port"),
        ("--replicas a:1,a:1", "a:1 twice"),
        ("--replicas a:1 --replica-tls-key key", "needs --replica-tls-cert"),
        ("--replicas a:1 --replica-tls-ca absent.pem", "Cannot read absent.pem"),
        ("--replicas a:1 --max-queued-requests 0", "must be 1 or more"),
    ],
)
def test_a_wrong_flag_is_named(line, said):
    with pytest.raises(ConfigError, match=said):
        config(line)


def test_a_name_is_followed_and_neither_a_failure_nor_a_hung_look_up_loses_a_replica():
    failure, released = socket.gaierror("no such name"), threading.Event()
    answers = [failure, ["127.0.0.2"], failure, ["127.0.0.2", "127.0.0.3"], ["127.0.0.2", "127.0.0.3"], ["::1"]]

    def scripted(name):
        if name == "hung" or not answers:
            released.wait()
            return []
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    async def run():
        seen = asyncio.Queue()
        flags = FleetConfig("fixed:1,dns:///hung:2,dns:///pods:3", resolve_interval_s=0.1)
        task = asyncio.create_task(Discovery(flags, scripted).run(seen.put_nowait))
        try:
            return [await seen.get() for _ in range(4)]
        finally:
            task.cancel()
            released.set()

    fixed, one = {"fixed:1": "fixed"}, {"127.0.0.2:3": "pods"}
    assert asyncio.run(run()) == [
        fixed,
        fixed | one,
        fixed | one | {"127.0.0.3:3": "pods"},
        fixed | {"[::1]:3": "pods"},
    ]


def test_a_host_with_both_kinds_of_address_is_one_replica():
    assert look_up("localhost") == ["127.0.0.1"]
