"""Models by name, from a stand-in for the hub and an empty cache."""

import hashlib
import http.server
import json
import threading
import time

import pytest
from huggingface_hub import constants, hf_api

from phalanx.formats.hub import fetch
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.loading import load_model
from phalanx.shard.weights.files import find_weights
from tests.commands import shard_address
from tests.models import save_tiny_llama
from tests.scheduler.test_adapter_folders import save_adapter

COMMIT = "1" * 40
STATUSES = {"GatedRepo": 401, 403: 403, 429: 429, 503: 503}


@pytest.fixture
def hub(deployment, tmp_path):
    """Serves `hub.folder` as owner/model. Like some mirrors, it says no more of a missing file than 404."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = server.folder / self.path.rpartition("/")[2]
            server.asked.append((self.command, self.path))
            known = self.path.startswith(("/owner/model/resolve/", "/api/models/owner/model"))
            content = path.read_bytes() if known and path.is_file() else b""
            if "/tree/" in self.path:
                files = [{"type": "file", "path": f.name, "size": 1, "oid": "0"} for f in server.folder.iterdir()]
                content = json.dumps(files if known and "additional_chat" not in self.path else []).encode()
            if server.is_silent:
                return server.closing.wait() and b""
            refusal = server.refusal if known else "RepoNotFound"
            if "/resolve/nope/" in self.path:
                refusal = "RevisionNotFound"
            content = b"" if refusal else content
            self.send_response(200 if content else STATUSES.get(refusal, 404))
            if isinstance(refusal, str):
                self.send_header("X-Error-Code", refusal)
            if content:
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            content = self.do_HEAD()
            # Slow enough to be seen in progress.
            time.sleep(0.5 if self.path.endswith(".safetensors") else 0)
            self.wfile.write(content)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.asked, server.refusal = tmp_path / "published", [], None
        server.is_silent, server.closing = False, threading.Event()
        deployment.environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
        }
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(("file_size", "count"), [pytest.param("1GB", 1, marks=pytest.mark.large), ("600KB", 2)])
def test_a_model_is_downloaded_with_progress_and_then_works_offline(deployment, hub, file_size, count):
    save_tiny_llama(hub.folder, max_shard_size=file_size)
    (hub.folder / "generation_config.json").unlink()
    if count == 2:
        (hub.folder / "pytorch_model.bin").write_text("Not needed beside safetensors.")
    else:
        (hub.folder / "model.safetensors").rename(hub.folder / "another-name.safetensors")
    for offline in ("0", "1"):
        deployment.environment["HF_HUB_OFFLINE"] = offline
        server = deployment.serve("owner/model", "--revision", "v1", "-tp", count if offline == "0" else 1)
        server.wait_serving()
        server.popen.terminate()
        assert (server.wait(), server.complaints(), deployment.leftovers()) == (0, [], [])
        assert any("downloading" in line["event"] for line in server.log()) == (offline == "0")
    assert {path.split("/")[4] for _, path in hub.asked if "/resolve/" in path} == {"v1", COMMIT}
    assert ("GET", f"/owner/model/resolve/{COMMIT}/pytorch_model.bin") not in hub.asked


def test_a_model_that_the_hub_does_not_have(deployment, hub):
    server = deployment.serve("nobody/nothing")
    assert server.wait() == 1
    (line,) = server.complaints()
    assert "'nobody/nothing': it is neither a folder nor a model on the hub" in line["event"]


@pytest.mark.parametrize(
    ("refusal", "revision", "cause"),
    [
        ("GatedRepo", "main", "it is gated"),
        (None, "nope", "no revision 'nope'"),
        (403, "main", "the hub answers 403; either HF_TOKEN may not read this model, or a proxy"),
    ],
)
def test_a_model_that_the_hub_withholds(deployment, hub, shards, refusal, revision, cause):
    hub.refusal = refusal
    server = deployment.scheduler("owner/model", shards.addresses(1), "--revision", revision)
    assert server.wait() == 1
    (line,) = server.complaints()
    assert cause in line["event"] and "'owner/model'" in line["event"]


@pytest.fixture
def cached(hub, deployment, monkeypatch):
    """This process has downloaded the model, in parts. The cache does not say which optional files the model lacks."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", deployment.environment["HF_HUB_CACHE"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint := deployment.environment["HF_ENDPOINT"])
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    save_tiny_llama(hub.folder, max_shard_size="600KB")
    paths = [fetch("owner/model", None, path.name) for path in hub.folder.iterdir()]
    hub.asked.clear()
    return paths[0].parent


@pytest.mark.parametrize("trouble", ["GatedRepo", 403, 429, 503, "silent"])
def test_a_cached_model_asks_a_troubled_hub_only_once(hub, cached, trouble):
    hub.refusal, hub.is_silent = trouble, trouble == "silent"
    model, text = load_model(ModelConfig("owner/model"))
    assert (model.name, model.revision, model.folder, text.vocab_size) == ("owner/model", COMMIT, str(cached), 257)
    # The second is a shard on a machine that keeps its cache elsewhere.
    for folder in (model.folder, "/no/such/folder"):
        assert find_weights(model.name, COMMIT, folder, "auto", print) == sorted(cached.glob("*.safetensors"))
    assert hub.asked == [("HEAD", "/owner/model/resolve/main/config.json")]


@pytest.mark.parametrize("stray", ["consolidated.safetensors", "model.fp16.safetensors"])
def test_a_cache_with_only_another_format_gets_transformers_files(hub, cached, stray):
    (hub.folder / stray).write_text("Weights in another format.")
    fetch("owner/model", None, stray)
    for path in cached.glob("model[-.]*"):
        if path.name != stray:
            path.unlink()
    found = find_weights("owner/model", COMMIT, str(cached), "auto", print)
    assert [path.name for path in found] == sorted(path.name for path in hub.folder.glob("model-*"))


def test_an_adapter_on_the_hub_is_found_beside_its_base_or_alone(hub, cached, tiny):
    save_adapter(hub.folder, base_model_name_or_path=str(tiny))
    adapter = load_model(ModelConfig("owner/model"))[0].adapter
    hub.refusal = 503
    assert adapter and load_model(ModelConfig("owner/model"))[0].adapter == adapter
    hub.refusal = None
    for folder in (hub.folder, cached):
        (folder / "config.json").unlink()
    model, _ = load_model(ModelConfig("owner/model"))
    assert (model.name, model.adapter) == (str(tiny), adapter)


def test_so_does_a_cached_tokenizer(hub, cached, tiny):
    hub.refusal = 503
    assert load_model(ModelConfig(str(tiny), tokenizer="owner/model"))[1].vocab_size == 257
    assert len(hub.asked) == 1


def test_a_cached_model_is_served_while_the_hub_is_down(deployment, hub, cached):
    hub.shutdown()
    hub.socket.close()
    server = deployment.serve("owner/model")
    assert server.wait_serving()["model"] == "owner/model"
    (line,) = server.complaints()
    assert "Using only the cached files of 'owner/model'" in line["event"] and "refused" in line["event"]


@pytest.mark.slow
def test_no_weights_are_downloaded_in_vain(deployment, hub):
    save_tiny_llama(hub.folder, max_shard_size="600KB")
    (last := max(hub.folder.glob("*.safetensors"))).unlink()
    addresses = [shard_address(deployment.shard())]
    for flags, cause in ((["--quantization", "awq"], "is not quantised"), ([], f"has no {last.name}, which")):
        server = deployment.scheduler("owner/model", addresses, *flags)
        assert server.wait() == 1
        (line,) = server.complaints()
        assert cause in line["event"]
    deployment.scheduler("owner/model", addresses, "--load-format", "dummy").wait_serving()
    assert [path for method, path in hub.asked if method == "GET" and path.endswith(".safetensors")] == []
