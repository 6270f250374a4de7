"""Models by name, from a stand-in for the hub and an empty cache."""

import hashlib
import http.server
import json
import threading
import time

import pytest

from tests.commands import shard_address
from tests.models import save_tiny_llama

COMMIT = "1" * 40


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
            refusal = server.refusal if known else "RepoNotFound"
            if "/resolve/nope/" in self.path:
                refusal = "RevisionNotFound"
            content = b"" if refusal else content
            self.send_response(200 if content else 401 if refusal == "GatedRepo" else 404)
            if refusal:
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
        deployment.environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
        }
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("file_size", "count"), [("1GB", 1), ("600KB", 2)])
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
    ("refusal", "revision", "cause"), [("GatedRepo", "main", "it is gated"), (None, "nope", "no revision 'nope'")]
)
def test_a_model_that_the_hub_withholds(deployment, hub, shards, refusal, revision, cause):
    hub.refusal = refusal
    server = deployment.scheduler("owner/model", shards.addresses(1), "--revision", revision)
    assert server.wait() == 1
    (line,) = server.complaints()
    assert cause in line["event"]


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
