"""`phalanx serve --data-parallel-size`: a gateway, and groups as its children."""

import asyncio
import contextlib
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from phalanx import LLM, SamplingParams
from phalanx.bench.deployment import wait_for
from phalanx.client import Client
from phalanx.errors import ConfigError, UnauthenticatedError, UnavailableError
from phalanx.gateway.groups import gpus
from phalanx.gateway.groups.supervisor import Supervisor, pause_before_restart
from phalanx.scheduler.config import Config
from tests.commands import DOWN, UP, liveness, phalanx, readiness
from tests.scheduler.api.http.calls import COMPLETIONS, ask, begin, events, refusal

LONG = {"prompt": "abc", "max_tokens": 400, "ignore_eos": True, "seed": 1, "return_token_ids": True}


def schedulers(parent):
    found = []
    for child in psutil.Process(parent).children():
        with contextlib.suppress(psutil.Error):
            found += [child] * ("phalanx.gateway.groups.child" in child.cmdline())
    return found


def tokens_in(response):
    return [token for chunk in events(response.read()) for token in chunk["choices"][0]["token_ids"]]


def test_groups_get_neighbouring_gpus_and_share_the_spares():
    assert gpus.divide_gpus(list("abcdefg"), 2, 2) == [list("abeg"), list("cdf")]


def test_only_the_gpus_that_the_driver_finds_are_listed(monkeypatch):
    monkeypatch.setenv(gpus.VARIABLE, "GPU-absent,0")
    assert asyncio.run(gpus.list_gpus(120)) == []


def test_too_few_gpus_are_an_error_if_gpus_were_asked_for(monkeypatch):
    async def three(_):
        return ["0", "1", "2"]

    monkeypatch.setattr(gpus, "list_gpus", three)
    with pytest.raises(ConfigError, match=r"shards: 4, GPUs: 3\); lower --data-parallel-size"):
        asyncio.run(Supervisor(Config.of("m", device="cuda", tensor_parallel_size=2), 2).run(print))


def test_restarts_back_off():
    assert [pause_before_restart(losses) for losses in (1, 2, 3, 4, 9, 10**6)] == [0, 0.5, 1, 2, 30, 30]


def test_a_group_has_none_of_the_users_ways_in():
    flags = {"host": "0.0.0.0", "api_key": ("sesame",), "health_port": 1, "shard_secret": "s", "ssl_certfile": "c"}
    supervisor = Supervisor(Config.of("m", **flags, allowed_media_domains=("a",), drain_timeout_s=9), 2)
    gateway, group = supervisor.gateway_config(), supervisor.group_config("cpu")
    assert {name: getattr(gateway.server, name) for name in flags} == flags
    assert (gateway.calls.allowed_media_domains, gateway.calls.drain_timeout_s) == (("a",), 9)
    assert [getattr(group.server, name) for name in flags] == [
        "127.0.0.1",
        (gateway.fleet.replica_api_key,),
        *[None] * 3,
    ]
    assert (group.model.allowed_media_domains, group.device.groups_on_machine) == ((), 2)


def test_a_scheduler_that_freezes_in_its_first_start_is_killed_and_named():
    async def run():
        task = asyncio.create_task(Supervisor(Config.of("m", device="cpu", scheduler_timeout_s=1), 1).run(lambda _: 0))
        while not (found := schedulers(os.getpid())):  # noqa: ASYNC110
            await asyncio.sleep(0)
        found[0].suspend()
        with pytest.raises(ConfigError, match=rf"group 0 \(pid {found[0].pid}\) was frozen for 1 s before it served"):
            await task
        assert not found[0].is_running()

    asyncio.run(run())


@pytest.mark.slow
def test_streams_outlive_a_scheduler_which_is_replaced_and_a_drain_leaves_nothing(deployment, tiny):
    patience = "--heartbeat-timeout", 60, "--step-timeout", 60, "--scheduler-timeout", 60, "--drain-timeout", 120
    server = deployment.serve(tiny, "-dp", 2, "--api-key", "sesame", *patience)
    serving = server.logged(event="Serving")
    assert (serving["lifecycle"], serving["http"], readiness(server)) == ("serve", server.address("http"), UP)
    assert not any("torch" in each.path for each in psutil.Process(server.pid).memory_maps())
    first, second = schedulers(server.pid)
    ports = [each.laddr for each in first.net_connections() if each.status == psutil.CONN_LISTEN]
    assert {port.ip.removeprefix("::ffff:") for port in ports} == {"127.0.0.1"}
    said = []
    for port in ports:
        with (
            Client(f"127.0.0.1:{port.port}", api_key="sesame", failover_s=0) as client,
            pytest.raises((UnauthenticatedError, UnavailableError)) as raised,
        ):
            client.generate("a")
        said.append(raised.type)
    assert UnauthenticatedError in said
    assert refusal(server, COMPLETIONS, LONG | {"model": "other"}).startswith("404")
    # Only a replica compiles a grammar, and by then the gateway has let go of the body.
    status, refused = ask(server, COMPLETIONS, {"prompt": "a", "guided_regex": "(", "stream": True})
    assert (status, refused["error"]["param"]) == (400, "guided_regex")
    with server.client() as client:
        assert client.model_info().tensor_parallel_size == 1
    expected = ask(server, COMPLETIONS, LONG)[1]["choices"][0]["token_ids"]
    rest = ask(server, COMPLETIONS, LONG | {"resume_token_ids": expected[:390]})[1]["choices"][0]["token_ids"]
    assert rest == expected[390:]

    def open_streams():
        """Their shards are frozen, so that no stream can end too soon. Different salts spread them."""
        workers = [each for group in schedulers(server.pid) for each in group.children(recursive=True)]
        for worker in workers:
            worker.suspend()
        bodies = [LONG | {"stream": True, "cache_salt": str(index)} for index in range(6)]
        return workers, [begin(server, COMPLETIONS, body).getresponse() for body in bodies]

    def thaw(workers):
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.resume()

    workers, streams = open_streams()
    first.kill()
    thaw(workers)
    assert [tokens_in(stream) for stream in streams] == [expected] * 6
    server.wait_for(lambda: len(set(schedulers(server.pid)) - {first}) == 2, "its replacement")
    assert second.is_running()

    workers, streams = open_streams()
    # As systemd does.
    deployment.signal_all(signal.SIGTERM)
    server.wait_for(lambda: readiness(server) == DOWN, "the drain")
    assert (liveness(server), refusal(server, COMPLETIONS, LONG)) == (UP, "503 The server is stopping.")
    thaw(workers)
    assert [tokens_in(stream) for stream in streams] == [expected] * 6
    assert (server.wait(), deployment.leftovers()) == (0, [])
    assert len(server.log(event="Serving")) == 1
    (complaint,) = server.log(level="error")
    assert f"(pid {first.pid}) was killed by SIGKILL, and is replaced" in complaint["event"]


@pytest.mark.large
def test_a_frozen_scheduler_is_replaced_and_a_killed_server_leaves_nothing(deployment, tiny):
    server = deployment.serve(tiny, "-dp", 2, "--scheduler-timeout", 10)
    server.logged(event="Serving")
    frozen, other = schedulers(server.pid)
    frozen.suspend()
    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda salt: ask(server, COMPLETIONS, LONG | {"cache_salt": salt}), "abcd")
        assert [status for status, _ in replies] == [200] * 4
    server.wait_for(lambda: not frozen.is_running(), "its end")
    server.wait_status(lambda status: [each["state"] for each in status["replicas"]] == ["ready"] * 2, "a new group")
    assert "was frozen for 10 s" in server.logged(level="error")["event"]
    other.suspend()
    server.popen.kill()
    wait_for(lambda: not deployment.leftovers(), "every process to end")


@pytest.mark.large
def test_a_first_start_that_fails_stops_the_server_with_its_cause(deployment, tiny):
    server = deployment.serve(tiny, "-dp", 2, "--max-model-len", 10**7)
    assert (server.wait(), deployment.leftovers()) == (1, [])
    assert server.log()[-1]["event"].startswith("phalanx serve: --max-model-len is 10,000,000")


@pytest.mark.large
def test_an_llm_and_a_batch_run_on_several_groups(tiny, tmp_path):
    with LLM(tiny, data_parallel_size=2, device="cpu") as llm:
        assert len(schedulers(psutil.Process().children()[-1].pid)) == 2
        outputs = llm.generate(["abc"] * 8, SamplingParams(seed=1, max_tokens=8), use_tqdm=False)
    (text,) = {output.outputs[0].text for output in outputs}
    line = {
        "custom_id": "a",
        "method": "POST",
        "url": COMPLETIONS,
        "body": {"prompt": "abc", "seed": 1, "max_tokens": 8},
    }
    (batch := tmp_path / "batch.jsonl").write_text(json.dumps(line))
    done = phalanx("run-batch", "-i", batch, "--model", tiny, "-dp", 2, "--device", "cpu")
    assert json.loads(done.stdout)["response"]["body"]["choices"][0]["text"] == text, done.stderr
