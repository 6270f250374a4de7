"""A server with no key takes no call from a web page that it was not told to allow."""

import contextlib

import grpc
import pytest

from phalanx.errors import ForbiddenError
from phalanx.net.web_pages import PageGuard
from phalanx.protos import inference_pb2 as pb
from phalanx.protos.inference_pb2_grpc import InferenceServiceStub
from tests.scheduler.api.http.calls import COMPLETIONS, ask, begin, refusal

BODY = {"prompt": "a", "max_tokens": 1}
LOOPBACK = PageGuard((), (), "127.0.0.1", True)
OPEN = PageGuard((), (), "0.0.0.0", False)
NAMED = PageGuard((), ("LLM.example:8000",), "0.0.0.0", False)


def test_a_server_with_no_key_refuses_foreign_pages_and_serves_its_own(shards, tiny):
    flags = "--allowed-origins", "https://app.example", "--allowed-hosts", "llm.example"
    with shards.serving(tiny, 1, *flags, "--health-port", 0, "--health-port-metrics") as server:
        foreign = {"origin": "https://other.example", "content-type": "text/plain"}
        for path, body in ((COMPLETIONS, BODY), ("/tokenize", {"prompt": "a"}), ("/status", None)):
            for headers, flag in ((foreign, "--allowed-origins"), ({"host": "other.example"}, "--allowed-hosts")):
                said = refusal(server, path, body, headers)
                assert said.startswith("403") and flag in said
        server.logged(event="A request ended", outcome="unauthenticated")
        assert server.status()["generated_tokens"] == 0

        own = {"origin": f"http://{server.address('http')}"}
        for headers in ({}, own, {"origin": "https://app.example"}, {"host": "llm.example"}):
            assert ask(server, COMPLETIONS, BODY, headers)[0] == 200
        for path, headers in (("/", {}), ("/docs", {}), ("/health", {"host": "10.1.2.3:8000"})):
            with contextlib.closing(begin(server, path, None, headers)) as connection:
                assert connection.getresponse().status == 200

        with grpc.insecure_channel(server.address("grpc")) as channel, pytest.raises(grpc.RpcError) as raised:
            InferenceServiceStub(channel).Generate(pb.GenerateRequest(prompt="a"), 60, [("origin", foreign["origin"])])
        assert raised.value.code() == grpc.StatusCode.PERMISSION_DENIED


@pytest.mark.parametrize(
    ("guard", "origin", "host", "flag"),
    [
        *((LOOPBACK, None, host, None) for host in (None, "LocalHost:1", "a.localhost", "[::1]:80", "127.0.0.2")),
        *(
            (LOOPBACK, None, host, "--allowed-hosts")
            for host in ("localhost.other.example", "127.0.0.1.other.example", "10.0.0.1", "[", ":80")
        ),
        *(
            (LOOPBACK, origin, "localhost:8000", "--allowed-origins")
            for origin in ("null", "", "http://localhost:3000", "http://localhost:8000.other.example")
        ),
        (LOOPBACK, "https://localhost:8000", "localhost:8000", None),
        (PageGuard(("*",), ("*",), "127.0.0.1", True), "https://a.example", "b.example", None),
        (PageGuard((), (), "my-machine", True), None, "my-machine:8000", None),
        (OPEN, None, "phalanx.default.svc:8000", None),
        (OPEN, "http://10.0.0.1:8000", "10.0.0.1:8000", None),
        # A page that has pointed its own name at the server.
        (OPEN, "http://other.example:8000", "other.example:8000", "--allowed-origins"),
        (NAMED, None, "other.example:8000", "--allowed-hosts"),
        (NAMED, "https://llm.example", "llm.example", None),
        (NAMED, None, "10.0.0.1", None),
    ],
)
def test_which_origins_and_hosts_pass(guard, origin, host, flag):
    with pytest.raises(ForbiddenError, match=flag) if flag else contextlib.nullcontext():
        guard.check(origin, host)
