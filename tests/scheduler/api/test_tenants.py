"""One server with TLS and several keys, whose files are laid out and replaced as Kubernetes does it."""

import contextlib
import http.client
import json
import secrets
import ssl

import grpc
import psutil
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from phalanx.bench.deployment import Deployment, wait_for
from phalanx.protos import inference_pb2 as pb
from phalanx.protos.inference_pb2_grpc import InferenceServiceStub

KEYS = "alice: key-a1 key-a2\nbob: key-b\nmonitoring: key-m\nkey-loose key-other\n"
LENGTH, CACHED = 100, 96
APIS = ("openai", "grpc", "vllm_grpc")


class Site:
    def __init__(self, folder):
        self.folder, self.authority, self.server = folder, trustme.CA(), None
        self.publish(KEYS)
        for name in ("keys", "server.pem", "clients.pem"):
            (folder / name).symlink_to(f"..data/{name}")

    def publish(self, keys, **others):
        """`authority` signs the server's certificate, and those of its clients."""
        (version := self.folder / secrets.token_hex(4)).mkdir()
        self.leaf = self.authority.issue_cert("127.0.0.1")
        files = {"server": self.leaf.private_key_and_cert_chain_pem.bytes(), "clients": self.authority.cert_pem.bytes()}
        for name, content in (files | others).items():
            (version / f"{name}.pem").write_bytes(content)
        if keys is not None:
            (version / "keys").write_text(keys)
        (self.folder / "next").symlink_to(version.name)
        (self.folder / "next").replace(self.folder / "..data")

    def begin(self, key, path, body=None, authority=None, has_certificate=True):
        authority, context = authority or self.authority, ssl.create_default_context()
        authority.configure_trust(context)
        if has_certificate:
            authority.issue_cert("client").configure_cert(context)
        connection = http.client.HTTPSConnection(self.server.address("http"), timeout=120, context=context)
        headers = {"x-api-key": key} if path == "/v1/messages" else {"authorization": f"Bearer {key}"}
        try:
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            return connection.getresponse()
        finally:
            # The response keeps the socket open for as long as it needs it.
            if connection.sock:
                connection.sock.close()

    def ask(self, key, path, body=None, **options):
        with self.begin(key, path, body, **options) as response:
            return response.status, response.read().decode()

    def channel(self, authority=None):
        leaf = (authority := authority or self.authority).issue_cert("client")
        pems = authority.cert_pem, leaf.private_key_pem, leaf.cert_chain_pems[0]
        return grpc.secure_channel(
            self.server.address("grpc"), grpc.ssl_channel_credentials(*(p.bytes() for p in pems))
        )

    def admits(self, key, authority=None):
        """On the HTTP port, and on the gRPC port."""
        by_http = by_grpc = False
        with contextlib.suppress(OSError):
            by_http = self.ask(key, "/v1/models", authority=authority)[0] == 200
        with contextlib.suppress(grpc.RpcError), self.channel(authority) as channel:
            by_grpc = bool(InferenceServiceStub(channel).GetModelInfo(pb.GetModelInfoRequest(), 60, bearing(key)))
        return by_http, by_grpc

    def cached_tokens(self, api, key, prompt):
        if api == "openai":
            _, reply = self.ask(key, "/v1/completions", {"prompt": prompt, "max_tokens": 1})
            return json.loads(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]
        with self.channel() as channel:
            if api == "grpc":
                request = pb.GenerateRequest(token_ids=prompt, sampling={"max_tokens": 1})
                return InferenceServiceStub(channel).Generate(request, 60, bearing(key)).usage.cached_tokens
            request = vllm.GenerateRequest(tokenized={"input_ids": prompt}, sampling_params={"max_tokens": 1})
            (reply,) = VllmEngineStub(channel).Generate(request, 60, bearing(key))
            return reply.complete.cached_tokens

    def usage(self, key):
        families = text_string_to_metric_families(self.ask(key, "/metrics")[1])
        samples = [sample for family in families for sample in family.samples if "tenant" in sample.labels]
        return {(s.labels["tenant"], s.labels.get("kind") or s.labels["outcome"]): s.value for s in samples}

    @contextlib.contextmanager
    def paused(self):
        """So that open requests stay open."""
        (worker := psutil.Process(json.loads(self.ask("key-m", "/status")[1])["shards"][0]["pid"])).suspend()
        try:
            yield
        finally:
            worker.resume()

    def wait_for_open(self, count):
        wait_for(lambda: json.loads(self.ask("key-m", "/load")[1])["server_load"] == count, f"{count} open requests")


def bearing(key):
    return [("authorization", f"Bearer {key}")]


def new_prompt():
    return list(secrets.token_bytes(LENGTH))


@pytest.fixture(scope="module")
def site(tiny, shards, tmp_path_factory):
    site = Site(folder := tmp_path_factory.mktemp("mounted"))
    flags = "--api-key-file", folder / "keys", "--ssl-certfile", folder / "server.pem", "--device", "cpu"
    flags += "--ssl-ca-certs", folder / "clients.pem", "--chat-template", "{{ messages[0].content }}"
    with Deployment() as deployment:
        patience = "--heartbeat-timeout", 300, "--step-timeout", 300
        site.server = deployment.scheduler(tiny, shards.addresses(1), *flags, *patience)
        site.server.logged(event="Serving")
        yield site
        site.server.popen.terminate()
        assert site.server.wait() == 0


@pytest.mark.parametrize("api", APIS)
def test_a_tenant_hits_only_its_own_prefixes(site, api):
    prompt = new_prompt()
    keys = "key-a1", "key-b", "key-loose", "key-other", "key-a2", "key-b", "key-loose"
    assert [site.cached_tokens(api, key, prompt) for key in keys] == [0] * 4 + [CACHED] * 3
    assert [site.cached_tokens(other, "key-a1", prompt) for other in APIS] == [CACHED] * 3


def test_abort_reaches_only_the_callers_own_requests(site):
    sampling = {"max_tokens": 5, "ignore_eos": True}
    request = vllm.GenerateRequest(request_id="same", tokenized={"input_ids": [1]}, sampling_params=sampling)
    with site.channel() as channel:
        stub = VllmEngineStub(channel)
        with site.paused():
            calls = [stub.Generate(request, 60, bearing(key)) for key in ("key-a1", "key-b")]
            site.wait_for_open(2)
            for key in ("key-loose", "key-a2"):
                stub.Abort(vllm.AbortRequest(request_ids=["same"]), 60, bearing(key))
        assert [next(call).complete.finish_reason for call in calls] == ["abort", "length"]


def test_usage_is_by_tenant_and_a_tenant_sees_only_its_own(site):
    site.wait_for_open(0)
    before, prompt = site.usage("key-m"), new_prompt()
    for api in APIS:
        site.cached_tokens(api, "key-b", prompt)
    assert site.ask("key-b", "/v1/completions", {"prompt": "a", "n": 0})[0] == 400
    site.wait_for_open(0)
    gained = {labels: count - before.get(labels, 0) for labels, count in site.usage("key-m").items()}
    assert {labels: count for labels, count in gained.items() if count} == {
        ("bob", "ok"): 3,
        ("bob", "invalid"): 1,
        ("bob", "prompt"): 3 * LENGTH,
        ("bob", "cached"): 2 * CACHED,
        ("bob", "completion"): 3,
    }
    assert {tenant for tenant, _ in site.usage("key-a2")} == {"alice"}


def test_the_log_names_the_tenant_and_the_api_and_nothing_shows_a_key_or_a_prompt(site):
    body = {"model": "", "max_tokens": 1, "messages": [{"role": "user", "content": "confidential"}]}
    assert site.ask("key-a1", "/v1/messages", body)[0] == 200
    site.server.logged(event="A request ended", api="anthropic", tenant="alice", prompt_tokens=len("confidential"))
    site.cached_tokens("grpc", "key-loose", new_prompt())
    shown = [site.ask("key-b", path)[1] for path in ("/status", "/metrics", "/load")]
    assert not [word for word in ("alice", "confidential") if word in repr(shown)]
    shown += [site.ask("key-m", "/metrics")[1], repr(site.server.log())]
    assert not [word for word in (*KEYS.split(), "confidential") if word[-1] != ":" and word in repr(shown)]


def test_keys_and_certificates_change_on_both_ports_and_no_stream_is_lost(site):
    site.cached_tokens("grpc", "key-a1", prompt := new_prompt())
    old, sampling = site.authority, {"max_tokens": 20, "ignore_eos": True}
    with site.channel() as channel:
        with site.paused():
            request = pb.GenerateRequest(prompt="a", sampling=sampling)
            by_grpc = InferenceServiceStub(channel).GenerateStream(request, 120, bearing("key-b"))
            by_http = site.begin("key-b", "/v1/completions", {"prompt": "a", "stream": True, **sampling})
            site.wait_for_open(2)
            site.authority = trustme.CA()
            site.publish("alice: key-a3\nmonitoring: key-m\n")
            wait_for(lambda: site.admits("key-a3") == (True, True), "the new files", every_s=0.2)
            assert site.admits("key-b") == site.admits("key-a1") == site.admits("key-a3", old) == (False, False)
        with by_http:
            assert '"finish_reason":"length"' in by_http.read().decode()
        assert sum(len(reply.token_ids) for reply in by_grpc) == 20
        with pytest.raises(grpc.RpcError, match="key is wrong"):
            InferenceServiceStub(channel).Generate(request, 60, bearing("key-b"))
    assert site.cached_tokens("openai", "key-a3", prompt) == CACHED
    site.publish(KEYS)
    wait_for(lambda: site.admits("key-b") == (True, True), "the first keys", every_s=0.2)


def test_a_missing_empty_or_broken_file_never_opens_the_server(site):
    def complained(*texts):
        return all(any(text in line["event"] for line in site.server.complaints()) for text in texts)

    site.publish(None, clients=b"")
    wait_for(lambda: complained("keys: No such file", "has no certificate"), "two warnings")
    assert (site.admits("key-b"), site.admits("")) == ((True, True), (False, False))
    with pytest.raises(OSError):
        site.ask("key-b", "/v1/models", has_certificate=False)

    site.publish("", server=site.leaf.private_key_and_cert_chain_pem.bytes()[:300])
    wait_for(lambda: complained("every call is refused", "its own key"), "two more warnings")
    assert site.admits("key-b") == site.admits("") == (False, False)
    assert site.ask("", "/health")[0] == 200

    site.publish(KEYS)
    wait_for(lambda: site.admits("key-b") == (True, True), "the mended files", every_s=0.2)
