"""Adapters, updates, sleep and embeddings through the gateway of `--data-parallel-size`, on real groups."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from safetensors.torch import load_file, save_file

from phalanx.client import AdminClient
from phalanx.errors import InvalidRequestError
from tests.commands import DOWN, UP, liveness, readiness
from tests.phalanx.gateway.test_data_parallel import schedulers
from tests.scheduler.api.http.calls import COMPLETIONS, ask, begin, events, refusal
from tests.scheduler.test_adapter_folders import save_adapter

KEY = "admin-sesame"
FLAGS = "-dp", 2, "--standby", 0, "--heartbeat-timeout", 60, "--step-timeout", 60, "--scheduler-timeout", 60
ASKED = {"prompt": "abc", "max_tokens": 24, "ignore_eos": True, "seed": 1, "return_token_ids": True}
MODELS = "base", "tune"
PUBLIC_PATHS = "/v1/models", "/status"


def outcome(chunks):
    """The tokens, and the weights that the response names."""
    (weights_id,) = {chunk["system_fingerprint"] for chunk in chunks}
    return [token_id for chunk in chunks for token_id in chunk["choices"][0]["token_ids"]], weights_id


def outcomes(server):
    """Of each model. Different salts spread the calls, and all must agree."""
    found = {}
    for model in MODELS:
        replies = [ask(server, COMPLETIONS, ASKED | {"model": model, "cache_salt": salt}) for salt in "abcdef"]
        assert {status for status, _ in replies} == {200}, replies
        found[model], *others = (outcome([reply]) for _, reply in replies)
        assert others == [found[model]] * 5
    return found


def wait_for_both(server):
    server.wait_status(lambda status: [each["state"] for each in status["replicas"]] == ["ready"] * 2, "both groups")


def train(tiny, folder):
    shutil.copytree(tiny, folder)
    tensors = load_file(tiny / "model.safetensors")
    save_file({name: tensor.flip(0) for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.slow
def test_a_group_that_is_killed_in_an_update_comes_back_with_every_change(deployment, tiny, tmp_path):
    trained = train(tiny, tmp_path / "trained")
    server = deployment.serve(tiny, *FLAGS, "--served-model-name", "base", "--enable-lora", "--admin-key", KEY)
    server.logged(event="Serving")
    with AdminClient(server.address("grpc"), admin_key=KEY) as admin, ThreadPoolExecutor() as pool:
        with pytest.raises(InvalidRequestError, match="use_dora"):
            admin.load_adapter("tune", save_adapter(tmp_path / "dora", use_dora=True))
        admin.load_adapter("tune", save_adapter(tmp_path / "tune"))
        assert [card["id"] for card in ask(server, "/v1/models")[1]["data"]] == list(MODELS)
        before = outcomes(server)

        # With their shards frozen, neither the streams nor the update can end before the kill.
        killed, kept = schedulers(server.pid)
        shards = [each for group in (killed, kept) for each in group.children(recursive=True)]
        for shard in shards:
            shard.suspend()
        bodies = [ASKED | {"model": model, "cache_salt": salt, "stream": True} for model in MODELS for salt in "abc"]
        streams = [begin(server, COMPLETIONS, body).getresponse() for body in bodies]
        update = pool.submit(admin.update_weights, trained)
        server.wait_for(lambda: server.log(change="UpdateWeights"), "the update to begin")
        killed.kill()
        for shard in shards:
            with contextlib.suppress(psutil.NoSuchProcess):
                shard.resume()
        assert [outcome(events(stream.read())) for stream in streams] == [before[body["model"]] for body in bodies]
        weights_id, after = update.result(), outcomes(server)
        assert weights_id in after["base"][1]
        assert len({tuple(tokens) for tokens, _ in (*before.values(), *after.values())}) == 4

        wait_for_both(server)
        assert {each["weights_id"] for each in server.status()["replicas"]} == {weights_id}
        admin.sleep()
        assert (admin.is_sleeping(), readiness(server), liveness(server)) == (True, DOWN, UP)
        assert refusal(server, COMPLETIONS, ASKED).startswith("503 The server is asleep")
        assert admin.update_weights(tiny) in before["base"][1]
        admin.wake_up()
        kept.kill()
        assert outcomes(server) == before


@pytest.mark.large
def test_the_http_routes_change_a_fleet_through_either_of_two_gateways(deployment, tiny, tmp_path):
    def change(server, path, body=b"", key=KEY):
        with contextlib.closing(begin(server, path, body, {"authorization": f"Bearer {key}"})) as connection:
            return (response := connection.getresponse()).status, response.read().decode()

    def start_gateway():
        gateway = deployment.gateway(addresses, "--admin-key", KEY, "--replica-timeout", 60)
        gateway.logged(event="Serving")
        return gateway

    flags = *FLAGS[2:], "--served-model-name", "base", "--enable-lora", "--admin-key", KEY
    replicas = [deployment.serve(tiny, *flags) for _ in range(2)]
    addresses = [replica.address("grpc") for replica in replicas]
    gateways = first, second = start_gateway(), start_gateway()
    update = {"model_path": str(train(tiny, tmp_path / "trained"))}
    adapter = {"lora_name": "tune", "lora_path": str(save_adapter(tmp_path / "adapter"))}
    for gateway in gateways:
        wait_for_both(gateway)
    for server in (first, replicas[0]):
        assert change(server, "/update_weights_from_disk", update, "wrong")[0] == 401
        assert change(server, "/update_weights_from_disk", {"model_path": str(tmp_path / "none")})[0] == 400
    assert [change(gateway, "/v1/load_lora_adapter", adapter)[0] for gateway in gateways] == [200] * 2
    before = outcomes(first)
    ((status, reply),) = {change(server, "/update_weights_from_disk", update) for server in (replicas[0], *gateways)}
    after = outcomes(first)
    assert (status, json.loads(reply)["weights_id"]) == (200, after["base"][1])
    assert not set(map(str, before.values())) & set(map(str, after.values()))
    assert str(tmp_path) not in str([ask(each, path) for each in (first, replicas[0]) for path in PUBLIC_PATHS])

    for process in (*gateways, replicas[0]):
        process.popen.terminate()
        process.popen.wait()
    restarted = deployment.serve(tiny, *flags, "--grpc-port", addresses[0].rpartition(":")[2])
    gateways = first, second = start_gateway(), start_gateway()
    assert outcomes(second) == after
    for gateway in gateways:
        wait_for_both(gateway)
    assert outcomes(restarted) == after

    assert [change(gateway, "/sleep")[0] for gateway in gateways] == [200] * 2
    assert change(first, "/wake_up?tags=weights")[0] == 200
    assert json.loads(change(second, "/is_sleeping", None)[1]) == {"is_sleeping": True}
    assert change(second, "/wake_up?tags=kv_cache")[0] == 200
    assert outcomes(second) == after
    assert [change(each, "/v1/unload_lora_adapter", {"lora_name": "tune"})[0] for each in gateways] == [200] * 2
    assert [card["id"] for card in ask(restarted, "/v1/models")[1]["data"]] == ["base"]


@pytest.mark.large
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"])
def test_pooled_results_are_those_of_one_group_even_through_a_kill(deployment, name):
    texts = [f"{'A longer text. ' * (index % 30)}Number {index}." for index in range(400)]

    def results(server):
        with server.client() as client:
            scores = list(client.score("Which number?", texts).scores)
            return scores, list(client.embed(texts).embeddings) if "cross" not in name else None

    (alone := deployment.serve(name, "--standby", 0)).wait_serving()
    expected = results(alone)
    (server := deployment.serve(name, *FLAGS)).logged(event="Serving")
    assert results(server) == expected
    killed = schedulers(server.pid)[0]
    for shard in killed.children(recursive=True):
        shard.suspend()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(results, server)
        server.wait_status(lambda status: status["requests"]["running"], "the call")
        killed.kill()
        assert call.result() == expected
    assert server.status()["moves"]["lost"]
    assert refusal(server, COMPLETIONS, {"prompt": "a"}).startswith("400 This model gives")
