"""Adapters, updates, sleep and embeddings through the gateway of `--data-parallel-size`, on real groups."""

import contextlib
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


@pytest.mark.slow
def test_a_group_that_is_killed_in_an_update_comes_back_with_every_change(deployment, tiny, tmp_path):
    trained = shutil.copytree(tiny, tmp_path / "trained")
    tensors = load_file(tiny / "model.safetensors")
    save_file({name: tensor.flip(0) for name, tensor in tensors.items()}, trained / "model.safetensors")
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
