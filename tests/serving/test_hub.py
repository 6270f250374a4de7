"""Models by name, from a stand-in for the hub and an empty cache."""

import hashlib
import http.server
import threading
import time

import pytest

from tests.models import save_tiny_llama

COMMIT = "1" * 40


@pytest.fixture
def hub(deployment, tmp_path):
    """Serves `hub.folder` as owner/model. Like some mirrors, it says no more of a missing file than 404."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = server.folder / self.path.rpartition("/")[2]
            known = self.path.startswith(("/owner/model/resolve/", "/api/models/owner/model"))
            content = path.read_bytes() if known and path.is_file() else b"[]" if "/tree/" in self.path else b""
            self.send_response(200 if content else 404)
            if not known:
                self.send_header("X-Error-Code", "RepoNotFound")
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
        server.folder = tmp_path / "published"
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
    for offline in ("0", "1"):
        deployment.environment["HF_HUB_OFFLINE"] = offline
        server = deployment.serve("owner/model", "-tp", count if offline == "0" else 1)
        server.wait_serving()
        server.popen.terminate()
        assert (server.wait(), server.complaints(), deployment.leftovers()) == (0, [], [])
        assert any("downloading" in line["event"] for line in server.log()) == (offline == "0")


def test_a_model_that_the_hub_does_not_have(deployment, hub):
    server = deployment.serve("nobody/nothing")
    assert server.wait() == 1
    (line,) = server.complaints()
    assert "'nobody/nothing': it is neither a folder nor a model on the hub" in line["event"]
