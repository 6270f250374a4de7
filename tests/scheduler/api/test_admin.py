"""Adapters and sets of weights as the APIs name them, and the calls that change a server."""

from unittest import mock

import grpc
import pytest

from phalanx.client import AdminClient, Client
from phalanx.errors import ConfigError, InvalidRequestError, UnauthenticatedError
from phalanx.formats.peft import Adapter
from phalanx.protos import inference_pb2, inference_pb2_grpc
from phalanx.scheduler.api.http.admin.routes import ADMIN_PATHS
from phalanx.scheduler.group.events import WAKE_TAGS
from tests.scheduler.api.http.calls import CHAT, CHATS, COMPLETIONS, ask, begin, refusal
from tests.scheduler.api.made_up_door import MadeUpDoor, serve

ROOT = {"authorization": "Bearer root"}


def post(server, path, body=b""):
    connection = begin(server, path, body, ROOT)
    try:
        return connection.getresponse().status
    finally:
        connection.close()


@pytest.mark.slow
def test_a_call_runs_on_the_adapter_and_the_weights_that_it_names():
    door = MadeUpDoor()
    door.named = {"sql": Adapter("sql", "a" * 64, ()), "law": Adapter("law", "b" * 64, ())}

    def check(server):
        def fingerprint(**fields):
            status, reply = ask(server, COMPLETIONS, {"prompt": "a", **fields})
            return reply["system_fingerprint"] if status == 200 else (status, reply["error"]["param"])

        cards = ask(server, "/v1/models")[1]["data"]
        assert [(card["id"], card["parent"]) for card in cards] == [("m", None), ("sql", "m"), ("law", "m")]
        for path, body in {
            CHATS: {"messages": CHAT},
            "/v1/responses": {"input": "a"},
            "/v1/messages": {"messages": CHAT, "max_tokens": 1},
        }.items():
            assert ask(server, path, body | {"model": "sql"})[1]["model"] == "sql"
            assert door.submitted.pop().adapter is door.named["sql"]
        sql = "new+" + "a" * 16
        assert [fingerprint(), fingerprint(model="sql"), fingerprint(model="sql", weights_id=sql)] == ["new", sql, sql]
        assert fingerprint(model="sql", weights_id=(old := sql.replace("new", "old"))) == old
        assert (door.submitted[-1].weights_id, door.submitted[-1].adapter) == ("old", door.named["sql"])
        for model, weights_id in (("law", sql), ("m", sql), ("sql", "new"), ("m", "gone"), ("sql", sql[3:])):
            assert fingerprint(model=model, weights_id=weights_id) == (404, "weights_id")
        assert fingerprint(model="art") == (404, "model")
        with Client(server.address("grpc"), model="sql") as client:
            info = client.model_info()
            assert client.generate("a").weights_id == info.weights_id == info.adapters[0].weights_id == sql

        assert "400 This model generates text" in refusal(server, "/v1/embeddings", {"input": "a"})
        for path in ADMIN_PATHS:
            assert refusal(server, path, {}).endswith("That route exists only with --admin-key.")
        assert not ADMIN_PATHS & ask(server, "/openapi.json")[1]["paths"].keys()
        with grpc.insecure_channel(server.address("grpc"), [("grpc.enable_http_proxy", 0)]) as channel:
            with pytest.raises(grpc.RpcError) as refused:
                inference_pb2_grpc.AdminServiceStub(channel).Sleep(inference_pb2.SleepRequest())
            assert refused.value.code() == grpc.StatusCode.UNIMPLEMENTED

    serve(door, check)
    assert not door.admin.mock_calls


@pytest.mark.parametrize("api_key", [(), ("tenant",)])
def test_only_the_admin_key_changes_a_server(api_key):
    door = MadeUpDoor()

    def check(server):
        paths = ask(server, "/openapi.json")[1]["paths"]
        assert {path for path in paths if "admin" in str(paths[path].popitem()[1].get("security"))} == ADMIN_PATHS
        for path in ADMIN_PATHS:
            for headers in ({}, {"authorization": "Bearer tenant"}, {"authorization": "Bearer roo"}):
                for spelling in (path, path + "/"):
                    assert refusal(server, spelling, {}, headers).startswith("401 The admin key is")
            assert ask(server, path + "%0A", {})[0] == 404
        with AdminClient(server.address("grpc"), admin_key="tenant") as admin, pytest.raises(UnauthenticatedError):
            admin.sleep()
        assert ask(server, "/v1/models", None, ROOT)[0] == (401 if api_key else 200)

    serve(door, check, api_key=api_key, admin_key="root")
    assert not door.admin.mock_calls


@pytest.mark.slow
def test_both_apis_ask_for_the_same_changes():
    door = MadeUpDoor()
    door.admin.update_weights.return_value, door.admin.is_sleeping.return_value = "newer", True
    expected = [
        mock.call.load_adapter("sql", "/a", True, ""),
        mock.call.unload_adapter("sql"),
        mock.call.update_weights("/b", ""),
        mock.call.sleep(1, "wait"),
        mock.call.sleep(2, "keep"),
        mock.call.wake_up({"weights"}),
        mock.call.wake_up(WAKE_TAGS),
        mock.call.is_sleeping(),
    ]

    def check(server):
        load = {"lora_name": "sql", "lora_path": "/a", "load_inplace": True}
        assert post(server, "/v1/load_lora_adapter", load) == 200
        assert post(server, "/v1/unload_lora_adapter", {"lora_name": "sql", "lora_int_id": 1}) == 200
        assert ask(server, "/update_weights_from_disk", {"model_path": "/b"}, ROOT)[1]["weights_id"] == "newer"
        for path in ("/sleep", "/sleep?level=2&mode=keep", "/wake_up?tags=weights", "/wake_up"):
            assert post(server, path) == 200
        assert ask(server, "/is_sleeping", None, ROOT) == (200, {"is_sleeping": True})
        with AdminClient(server.address("grpc"), admin_key="root") as admin:
            admin.load_adapter("sql", "/a", replace=True)
            admin.unload_adapter("sql")
            assert admin.update_weights("/b") == "newer"
            admin.sleep()
            admin.sleep(level=2, mode="keep")
            admin.wake_up(tags=["weights"])
            admin.wake_up()
            assert admin.is_sleeping()
            for path, body, cause in [
                ("/sleep?level=3", b"", "level is '3'"),
                ("/sleep?mode=nap", b"", "mode is 'nap'"),
                ("/sleep", {"mode": "keep"}, "query string"),
                ("/wake_up?tags=graphs", b"", "weights or kv_cache"),
                ("/v1/load_lora_adapter", load | {"lora_path": "a\0"}, "printable"),
                ("/update_weights_from_disk", {"model_path": "/b", "abort_all_requests": True}, "not supported"),
            ]:
                assert cause in refusal(server, path, body, ROOT)
            assert door.admin.mock_calls == expected * 2

            door.admin.load_adapter.side_effect = ConfigError("use_dora is not supported.")
            status, reply = ask(server, "/v1/load_lora_adapter", load, ROOT)
            assert (status, reply["error"]["param"]) == (400, "lora_path")
            with pytest.raises(InvalidRequestError, match="use_dora"):
                admin.load_adapter("sql", "/a")

    serve(door, check, admin_key="root")
