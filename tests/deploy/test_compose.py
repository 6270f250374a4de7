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
    programs = ("docker-compose", "haproxy", "tini", "valkey-server", "wget")
    if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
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


def test_each_secret_is_made_once(seen):
    assert seen["secrets"].keys() == {"shard", "kv-store", "kv-store-url", "password"}
    assert len({text for text in seen["secrets"].values() if len(text) > 32}) == 4
    assert seen["secrets"] == seen["secrets_after"]


def test_replicas_write_to_the_store(seen):
    assert seen["store"]["is_up"] and seen["store"]["written_pages"]


def test_no_tenant_is_shown_another(seen):
    alices, bobs = seen["shown"].values()
    assert 'tenant="alice"' in alices[1] and "phalanx_gateway_moves_total" in alices[1]
    assert 'tenant="bob"' in bobs[1] and not any("alice" in text for text in bobs)


def test_a_client_that_leaves_cancels_its_request(seen):
    assert seen["cancelled"] == list(KINDS)


def test_a_killed_shard_and_a_frozen_one_fail_nothing(seen):
    assert failures(seen, "lose_shards") == []
    assert [status["last_fault"]["rank"] for status in seen["lose_shards"]["statuses"]] == [0, 1]
    assert seen["crash_reports"] >= 2


def test_a_rolling_restart_fails_nothing(seen):
    assert failures(seen, "restart") == []
    assert list(seen["restart"]["codes"].values()) == 4 * [0]


def test_a_killed_scheduler_and_store_fail_nothing(seen):
    assert failures(seen, "kill_scheduler_and_store") == []
    assert sum(seen["kill_scheduler_and_store"]["moves"].values())


def test_a_killed_gateway_fails_only_plain_requests_that_were_open(seen):
    failed, killed_at = failures(seen, "kill_gateway"), seen["kill_gateway"]["killed_at"]
    assert failed
    assert [one for one in failed if one["kind"] == "ours" or not one["error"]] == []
    assert [one for one in failed if one.get("began_at", 0) > killed_at] == []
    assert any(stream["kind"] != "ours" and not stream["error"] for stream in seen["kill_gateway"]["streams"])


def test_a_frozen_gateway_is_cut_off_and_streams_leave_a_frozen_scheduler(seen):
    failed = failures(seen, "freeze")
    assert failed and not seen["freeze"]["left"] and sum(seen["freeze"]["moves"].values())
    assert [one for one in failed if one["kind"] == "ours" or not one["error"]] == []
    assert any(stream["kind"] != "ours" and not stream["error"] for stream in seen["freeze"]["streams"])
