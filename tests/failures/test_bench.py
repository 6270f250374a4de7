"""`phalanx bench faults` on a tiny model. It checks blame, events, tokens and leftovers itself, and never times."""

import itertools
import json
import os

import psutil
import pytest

from phalanx.bench.faults import moments
from phalanx.bench.faults.setting import Bench, Setting
from phalanx.bench.faults.silent import suite as silent
from phalanx.bench.faults.streams import Stream, undisturbed, varied_calls
from phalanx.bench.faults.teardown import lose_shard
from phalanx.bench.held_memory import WEIGHTS, HeldWatch
from tests.commands import phalanx
from tests.shard.models.cases import save_case

QUICKER = {"PHALANX_STEP_TIMEOUT": "3", "PHALANX_SCHEDULER_TIMEOUT": "5", "PHALANX_DEVICE": "cpu"}
CAUSES = {
    "kill": "exited",
    "freeze": "frozen",
    "exception": "exception",
    "device-error": "device_error",
    "hang": "stuck",
    "hang-gil": "frozen",
}


@pytest.fixture
def bench(tiny, tmp_path):
    def run(suite, *flags, model=tiny):
        output = tmp_path / "results.json"
        result = phalanx(
            "bench", "faults", model, "--suites", suite, *flags, "--output-json", output, env=os.environ | QUICKER
        )
        assert result.returncode == 0, result.stdout + result.stderr
        rows = json.loads(output.read_text())["results"][suite]
        if skipped := [row["skipped"] for row in rows if "skipped" in row]:
            pytest.skip(skipped[0])
        return rows

    return run


@pytest.mark.parametrize(("fault", "rank"), [("freeze", 0), ("device-error", 1)])
def test_a_fault_ends_the_group(tiny, monkeypatch, fault, rank):
    """Each costs a server, so these are just the faults that test_exit.py does not have."""
    monkeypatch.setenv("PHALANX_DEVICE", "cpu")
    row = lose_shard(Bench(Setting(), str(tiny), network=None), fault, rank)
    assert (row["cause"], row["problems"]) == (CAUSES[fault], [])


@pytest.mark.slow
def test_a_lost_scheduler_takes_its_shards_with_it(bench):
    assert [row["left_behind"] for row in bench("teardown", "--only", "kill-scheduler,freeze-scheduler")] == [[], []]


@pytest.mark.large
def test_a_cut_network_ends_the_group(bench):
    rows = bench("teardown", "--only", "cut,cut-peers")
    assert [row["cause"] for row in rows] == ["unreachable", "unreachable", "partitioned"]


@pytest.mark.slow
def test_every_fault_at_every_rank_is_blamed_and_streams_survive_it(bench):
    rows = bench("recover", "--only", ",".join(CAUSES))
    assert [(row["fault"], row["rank"], row["cause"], row["failed"], row["changed"]) for row in rows] == [
        (fault, rank, cause, 0, 0) for fault, cause in CAUSES.items() for rank in (0, 1)
    ]


@pytest.mark.slow
def test_streams_survive_several_faults_at_once(bench):
    rows = bench("recover", "--only", "kill-all,freeze-all,kill-in-recovery")
    assert [(row["failed"], row["changed"]) for row in rows] == [(0, 0)] * 4


@pytest.mark.slow
def test_streams_survive_cuts_and_shards_that_come_back_on_a_new_address(bench):
    rows = bench("recover", "--only", "new-address,cut,cut-peers")
    assert [(row["failed"], row["changed"]) for row in rows] == [(0, 0)] * 6


@pytest.mark.slow
@pytest.mark.parametrize("cases", [moments.FAULTS[-2:], pytest.param(moments.FAULTS, marks=pytest.mark.large)], ids=len)
def test_a_fault_at_any_moment_of_the_mirror_changes_no_token(bench, cases):
    rows = bench("moments", "--only", ",".join(cases))
    assert [row["case"] for row in rows] == ["layer 0", "layer 1", "layer 2", *moments.FAULTS[1:]][-len(rows) :]
    assert {row["case"].split()[0] for row in rows} == set(cases)
    assert all(row["changed"] == 0 < row["kept_tokens"] for row in rows)
    assert [row["teardowns"] for row in rows[-2:]] == [2, 2]


@pytest.mark.large
def test_a_fault_in_any_layer_of_a_hybrid_changes_no_token(bench, tmp_path):
    """The fault leaves the states of the earlier layers a token ahead of the rest."""
    save_case(
        folder := tmp_path / "hybrid", "nemotron_h", layers_block_type=["linear_attention", "mlp", "full_attention"]
    )
    rows = bench("moments", "--only", "layer,chunk", model=folder)
    assert [row["case"] for row in rows] == ["layer 0", "layer 1", "layer 2", "chunk"]
    assert all((row["teardowns"], row["changed"]) == (1, 0) for row in rows)


@pytest.mark.slow
def test_each_silent_fault_is_found_and_its_rank_named(tiny, monkeypatch):
    """One server takes them all, at alternate ranks. The `large` test below has each at each rank."""
    for name, value in (QUICKER | {"PHALANX_CHECK_INTERVAL": "1"}).items():
        monkeypatch.setenv(name, value)
    cases = list(zip(silent.FAULTS, itertools.cycle((0, 1))))
    rows = silent.run_cases(Bench(Setting(patience_s=90), str(tiny), network=None), cases)
    assert [(row["cause"], row.get("named_rank"), row["problems"]) for row in rows] == [
        (silent.CAUSES[fault], rank, []) for fault, rank in cases
    ]


@pytest.mark.large
def test_each_silent_fault_is_found_at_each_rank(bench, monkeypatch):
    monkeypatch.setenv("PHALANX_CHECK_INTERVAL", "1")
    assert [(row["fault"], row["named_rank"]) for row in bench("silent")] == [*itertools.product(silent.FAULTS, (0, 1))]


@pytest.mark.large
def test_neither_a_new_worker_nor_a_new_scheduler_reads_the_checkpoint(bench, tiny):
    files = sorted(tiny.iterdir())
    rows = bench("pause", "--only", "no-checkpoint,new-scheduler")
    assert [row["weights"] for row in rows[:2]] == ["held", "held"] and len(rows) == 4
    assert sorted(tiny.iterdir()) == files


def test_held_weights_are_seen_until_they_are_freed():
    with HeldWatch() as watch:
        os.write(fd := os.memfd_create(WEIGHTS), bytes(8192))
        # Other tests' ranks may have left chunks in this process.
        watch.look([psutil.Process()])
        before, copy = watch.alive(), os.dup(fd)
        os.close(fd)
        assert sorted(watch.alive()) == sorted(before)
        os.close(copy)
        assert watch.alive().count((WEIGHTS, 8192)) == before.count((WEIGHTS, 8192)) - 1


@pytest.mark.large
def test_a_soak_leaks_no_thread_or_descriptor(bench):
    first, *_, last, summary = bench("soak", "--runs", 10)
    assert sum(summary["faults"].values()) == 10
    assert first["held"] == last["held"] and last["held"]["files"] >= 4
    for process in ("scheduler", "service", "worker"):
        # A standby's link, and gRPC's threads, come and go. A leak of one for each fault would show as eight.
        assert last[process]["fds"] <= first[process]["fds"] + 5
        assert last[process]["threads"] <= first[process]["threads"] + 5


@pytest.mark.slow
def test_random_endings_leave_nothing(bench):
    rows = bench("leaks", "--only", "kill-service,freeze-service", "--runs", 2, "--seed", 74)
    assert {row["fault"]: row["left_behind"] for row in rows} == {"kill-service": [], "freeze-service": []}


@pytest.mark.slow
def test_neither_busy_cores_nor_a_pause_causes_a_teardown(bench, monkeypatch):
    # The pause, of 6 s, is longer than every timeout of the server, and well short of the client's.
    monkeypatch.setenv("PHALANX_CHECK_INTERVAL", "1")
    rows = bench("calm", "--duration", 3)
    assert [(row["teardowns"], row["alarms"]) for row in rows] == [(0, [])] * 2 and rows[1]["canaries"] > 1


def test_the_judge_notices_a_lost_or_changed_stream(deployment, tiny):
    server, (call,) = deployment.serve(tiny), varied_calls(1, max_tokens=4)
    server.wait_serving()
    lost, changed = Stream(call), Stream(call)
    changed.finish_reason = "length"
    assert undisturbed(server, [call])([lost, changed]) == {"requests": 2, "failed": 1, "changed": 1}
    assert len(deployment.leftovers()) == 3
