"""One gateway in front of two models, through each API."""

import io
import json
import signal
import zipfile

import grpc
import pytest
from smg_grpc_proto.generated import common_pb2, vllm_engine_pb2, vllm_engine_pb2_grpc

from phalanx.bench.deployment import reserve_port
from phalanx.errors import InvalidRequestError, NotFoundError, UnavailableError
from tests.commands import DOWN, UP, phalanx, readiness
from tests.models import save_tiny_llama
from tests.scheduler.api.http.calls import COMPLETIONS, ask, begin, refusal

ASKED = {"prompt": "abc", "max_tokens": 8, "seed": 1, "ignore_eos": True}


@pytest.mark.large
def test_a_gateway_serves_each_model_by_its_name(deployment, tiny, tmp_path):
    save_tiny_llama(tmp_path, num_hidden_layers=1)
    ports = reserve_port(), reserve_port()
    gateway = deployment.gateway([f"127.0.0.1:{ports[0]}", f"dns:///localhost:{ports[1]}"], "--replica-timeout", 60)
    assert readiness(gateway) == DOWN
    assert refusal(gateway, "/v1/models").startswith("503")
    assert refusal(gateway, COMPLETIONS, ASKED).startswith("503")

    first = deployment.serve(tiny, "--served-model-name", "a", "--grpc-port", ports[0])
    gateway.logged(event="Serving")
    with grpc.insecure_channel(gateway.address("grpc")) as channel:
        stub = vllm_engine_pb2_grpc.VllmEngineStub(channel)
        assert stub.HealthCheck(vllm_engine_pb2.HealthCheckRequest()).healthy
        assert stub.GetModelInfo(vllm_engine_pb2.GetModelInfoRequest()).served_model_name == "a"
        assert stub.GetServerInfo(vllm_engine_pb2.GetServerInfoRequest()).max_num_seqs == 256
        assert stub.GetLoads(vllm_engine_pb2.GetLoadsRequest()).loads[0].max_total_num_tokens > 0
        archive = b"".join(chunk.data for chunk in stub.GetTokenizer(common_pb2.GetTokenizerRequest()))
        assert {"config.json", "tokenizer.json"} <= set(zipfile.ZipFile(io.BytesIO(archive)).namelist())
        request = vllm_engine_pb2.GenerateRequest(text="abc", sampling_params={"max_tokens": 4, "ignore_eos": True})
        assert len(list(stub.Generate(request))[-1].complete.output_ids) == 4

    second = deployment.serve(tmp_path, "--served-model-name", "b", "--grpc-port", ports[1])
    gateway.wait_status(lambda status: status["models"] == ["a", "b"], "both models")
    assert [card["id"] for card in ask(gateway, "/v1/models")[1]["data"]] == ["a", "b"]
    replies = {name: ask(server, COMPLETIONS, ASKED)[1] for name, server in (("a", first), ("b", second))}
    for name, direct in replies.items():
        for choice in ({"model": name}, {"weights_id": direct["system_fingerprint"]}):
            reply = ask(gateway, COMPLETIONS, ASKED | choice)[1]
            assert (reply["model"], reply["choices"]) == (name, direct["choices"])
    with gateway.client() as client:
        assert client.model_info(model="b").weights_id == replies["b"]["system_fingerprint"]
        for kind, choice in [
            (InvalidRequestError, {}),
            (NotFoundError, {"model": "c"}),
            (UnavailableError, {"model": "a", "weights_id": replies["b"]["system_fingerprint"]}),
        ]:
            with pytest.raises(kind):
                client.generate("abc", **choice)
    done = phalanx("generate", "--address", gateway.address("grpc"), "--model", "b", "-i", "-", input="abc\n")
    assert replies["b"]["system_fingerprint"] in done.stdout, done.stderr
    assert gateway.metric("phalanx_gateway_ready") == 1

    second.popen.kill()
    gateway.wait_status(lambda status: "down" in [each["state"] for each in status["replicas"]], "the loss")
    waiting = begin(gateway, COMPLETIONS, ASKED | {"model": "b"})
    gateway.wait_status(lambda status: status["requests"]["waiting"] == 1, "the wait")
    assert readiness(gateway) == UP
    gateway.popen.send_signal(signal.SIGTERM)
    gateway.logged(event="Stopping")
    gateway.popen.send_signal(signal.SIGTERM)
    assert json.load(waiting.getresponse())["error"]["message"] == "The server is stopping."
    assert gateway.wait() == 0
    assert not gateway.log(level="raw")
