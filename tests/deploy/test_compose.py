"""deploy/compose.yaml, run once through every fault, behind the real HAProxy."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.deploy.compose_load import KINDS
from tests.deploy.compose_stack import DEPLOY, PATH

# The drill starts a dozen processes, and must pass on a busy machine too.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def seen(tiny):
    if missing := [name for name in ("docker-compose", "haproxy", "tini", "wget") if not shutil.which(name, path=PATH)]:
        pytest.skip(f"needs {', '.join(missing)}")
    command = [sys.executable, "-m", "tests.deploy.compose_drill", tiny]
    with subprocess.Popen(command, cwd=DEPLOY.parent, stdout=subprocess.PIPE) as drill:
        try:
            output = drill.communicate(timeout=540)[0]
        finally:
            drill.terminate()
    assert drill.returncode == 0
    return json.loads(output) or pytest.skip("needs network namespaces")


def failures(seen, fault):
    """The requests that did not end with the text of an undisturbed one."""
    requests, streams = seen[fault]["requests"], seen[fault]["streams"]
    assert {request["kind"] for request in requests} == {stream["kind"] for stream in streams} == set(KINDS)
    return [
        *(request for request in requests if request["error"] or request["text"] != seen["text"]),
        *(stream for stream in streams if stream["error"] or stream["text"] != seen["long_text"]),
    ]


@pytest.mark.parametrize("when", ["buffers", "buffers_after"])
def test_each_replica_has_a_shared_buffer(seen, when):
    buffers = {name: set(inodes) for name, inodes in seen[when].items()}
    assert buffers["shard-a0"] & buffers["shard-a1"]
    assert buffers["shard-b0"] & buffers["shard-b1"]
    assert not buffers["shard-a0"] & buffers["shard-b0"]


def test_the_secret_is_made_once(seen):
    assert len(seen["secret"]) > 32
    assert seen["secret"] == seen["secret_after"]


def test_a_client_that_leaves_cancels_its_request(seen):
    assert seen["cancelled"] == list(KINDS)


@pytest.mark.parametrize(("fault", "rank"), [("kill_shard", 0), ("freeze_shard", 1)])
def test_the_loss_of_a_shard_fails_nothing(seen, fault, rank):
    assert failures(seen, fault) == []
    assert seen[fault]["status"]["last_fault"]["rank"] == rank
    assert seen["crash_reports"] >= 2


def test_a_rolling_restart_fails_nothing(seen):
    assert failures(seen, "restart_replicas") == []
    assert list(seen["restart_replicas"]["codes"].values()) == 6 * [0]


def test_a_killed_scheduler_fails_only_plain_requests_that_were_open(seen):
    failed, killed_at = failures(seen, "kill_scheduler"), seen["kill_scheduler"]["killed_at"]
    assert failed
    assert [one for one in failed if one["kind"] == "ours" or not one["error"]] == []
    assert [one for one in failed if one.get("began_at", 0) > killed_at] == []
    assert any(stream["kind"] != "ours" and not stream["error"] for stream in seen["kill_scheduler"]["streams"])


def test_a_frozen_scheduler_is_cut_off_and_our_client_carries_on(seen):
    failed = failures(seen, "freeze_scheduler")
    assert seen["freeze_scheduler"]["was_cut"]
    assert [one for one in failed if one["kind"] == "ours" or not one["error"]] == []
