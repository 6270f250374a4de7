"""A rank's choosing of kernels, in one process. Most tests have a timer that reads its times from a table."""

import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from phalanx.kernels.checks.subject import Specimens, Subject
from phalanx.kernels.cpu import pacing
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.tuning import store
from phalanx.kernels.tuning.examiner import WrongDefault
from phalanx.kernels.tuning.menus import Candidate
from phalanx.kernels.tuning.timer import Timer
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.telemetry.tuning import describe_card, render_card
from phalanx.shard.device import tuner as tuning
from phalanx.shard.device.self_check import FailedChecks
from phalanx.shard.reporter import Findings
from tests.shard.planted_candidates import plant

LARGE, SMALL = "linear 96x64", "linear 32x64"
FIRST = pb.Tuning(may_time=True, budget_s=1000)


class TableTimer(Timer):
    def __init__(self, ops, times):
        self.ops, self.times, self.measured = ops, times, []

    def measure(self, run, is_replayed):
        picks, pick = [], self.ops.menus.pick
        self.ops.menus.pick = lambda *arguments: picks.append(pick(*arguments)) or picks[-1]
        result = run()
        del self.ops.menus.pick
        case, size = self.ops.menus.last_asked
        self.measured.append(str(case))
        found = self.times(picks[0].name, size)
        return found if isinstance(found, list) else [found] * 5, result

    def limits(self):
        return pb.Card(bytes_per_s=1e9, flops_per_s=1e10)


class Heard(Findings):
    def __init__(self):
        super().__init__()
        self.reasons, self.tried = {}, set()

    def passed_over(self, path, reason):
        self.reasons[path] = reason

    def trying(self, path):
        self.tried.add(path)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PHALANX_KERNEL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def start(monkeypatch):
    def start(times=lambda name, size: 1 if name == "slow" else 0.5, given=FIRST, card="a card", compiles=False):
        ops, specimens, generator = CpuOps(torch.bfloat16, 1), Specimens(), torch.Generator().manual_seed(0)
        ops.compiles = compiles
        for rows in (32, 96):
            matrix = torch.randn(rows, 64, generator=generator)
            specimens.add_matrix(ops.pack(matrix), matrix)
        subject = Subject(specimens, 64, 1e-6, False, ("silu_gate", ()), vocab_size=50)
        wanted = pb.Slice(max_num_batched_tokens=40, max_num_seqs=4, max_model_len=64)
        tuner = tuning.Tuner(ops, subject, wanted, pb.Machine(processor=card), 0, 1 << 20)
        tuner.ops, tuner.timer, tuner.heard = ops, TableTimer(ops, times), Heard()
        with monkeypatch.context() as patch:
            if times:
                patch.setattr(tuning, "new_timer", lambda *_: tuner.timer)
            tuner.prepare(given, tuner.heard)
        return tuner

    return start


def test_each_range_gets_its_fastest_and_the_default_keeps_what_is_noise(start, monkeypatch):
    plant(monkeypatch.setattr, ["small", "barely", "noisy", "large"])
    times = {"slow": 1, "barely": 0.98, "noisy": [0.2, 0.3, 0.7, 1.2, 1.3]}
    wins = {"small": (1, 2), "large": (40,)}
    tuner = start(lambda name, size: times.get(name) or (0.5 if size in wins[name] else 2))
    assert tuner.ops.menus.choices == {case: [(2, "small"), (6, "slow"), (40, "large")] for case in (LARGE, SMALL)}
    assert tuner.timer.measured[0] == LARGE and not tuner.heard.reasons
    timing = describe_card(tuner.card, tuner.choices)["cases"][LARGE]["ranges"][0]["timings"][0]
    assert (timing["size"], timing["seconds"], timing["default_seconds"]) == (1, 0.5, 1)


def test_bad_candidates_are_passed_over_and_recordings_go_on(start, monkeypatch):
    plant(monkeypatch.setattr, bad := ["wrong", "last-bit", "raises", "too-large", "fast"])
    tuner = start(lambda name, size: {"slow": 1, "fast": 0.5}.get(name, 0.1))
    assert tuner.ops.menus.choices == {case: [(40, "fast")] for case in (LARGE, SMALL)}
    assert list(reasons := tuner.heard.reasons) == [f"linear/{name}" for name in bad[:-1]]
    assert "differ from the reference" in reasons["linear/wrong"] and "bits differ" in reasons["linear/last-bit"]
    assert not tuner.ops.avoided and tuner.ops.capture(lambda: torch.zeros(1))


@pytest.mark.parametrize(("rows", "tokens"), [(96, 7), (32, 40)], ids=["at a ragged size", "at a later shape"])
def test_a_winner_that_fails_anywhere_wins_nowhere(start, monkeypatch, rows, tokens):
    def candidates(product, op, weight):
        def flawed(x, weight):
            return product(x, weight, None) + (weight.rows == rows and len(x) == tokens)

        sound = Candidate("slow", lambda x, weight: product(x, weight, None), invariant=True)
        return [sound, replace(sound, name="flawed", run=flawed), replace(sound, name="fast")]

    monkeypatch.setattr(pacing, "candidates", candidates)
    tuner = start(lambda name, size: {"slow": 1, "fast": 0.5, "flawed": 0.1}[name])
    assert tuner.ops.menus.choices == {case: [(40, "fast")] for case in (LARGE, SMALL)}


def plant_wrong_default(monkeypatch, is_wrong):
    def candidates(product, op, weight):
        sound = Candidate("fast", lambda x, weight: product(x, weight, None), invariant=True)
        return [replace(sound, name="slow", run=lambda x, weight: sound.run(x, weight) + 9 * is_wrong(len(x))), sound]

    monkeypatch.setattr(pacing, "candidates", candidates)


@pytest.mark.parametrize("is_cached", [False, True], ids=["timed", "chosen by another card"])
def test_a_default_that_is_wrong_at_one_size_fails_its_self_check(start, monkeypatch, is_cached):
    if is_cached:
        plant_wrong_default(monkeypatch, lambda tokens: False)
        assert start(lambda name, size: 1).ops.menus.choices[LARGE] == [(40, "slow")]
    plant_wrong_default(monkeypatch, lambda tokens: tokens == 40)
    with pytest.raises(FailedChecks) as failed:
        start()
    assert list(failed.value.reasons) == ["linear"]
    assert failed.value.reasons["linear"].endswith(f"with 40 rows, in {LARGE}")


def test_a_default_found_wrong_in_a_join_is_reported_and_fails_each_later_load(start, monkeypatch):
    is_broken, failed = [False], {}
    plant_wrong_default(monkeypatch, lambda tokens: is_broken[0])
    (tuner := start()).heard.failed, is_broken[0] = failed.__setitem__, True
    table = {SMALL: pb.Choice(ranges=[pb.ChosenRange(largest=40, candidate="slow")])}
    with pytest.raises(WrongDefault):
        tuner.adopt(pb.Tuning(choices=table, may_time=True), tuner.heard)
    with pytest.raises(FailedChecks) as again:
        tuner.prepare(pb.Tuning(), tuner.heard)
    assert again.value.reasons == failed and list(failed) == ["linear"] and not tuner.heard.reasons


def test_a_start_that_runs_out_of_time_keeps_defaults_and_the_next_finishes(start, monkeypatch):
    plant(monkeypatch.setattr, ["fast"])
    now = [0.0]

    def times(name, size):
        now[0] += 1
        return 1 if name == "slow" else 0.5

    monkeypatch.setattr(tuning.time, "monotonic", lambda: now[0])
    first = start(times, pb.Tuning(may_time=True, budget_s=26))
    assert now[0] <= 26 and first.choices[SMALL].is_partial
    assert first.ops.menus.choices == {LARGE: [(40, "fast")], SMALL: [(2, "fast"), (40, "slow")]}
    second = start()
    assert set(second.timer.measured) == {SMALL} and second.ops.menus.choices[SMALL] == [(40, "fast")]


def test_only_a_sound_file_for_the_same_card_and_code_is_read(start, monkeypatch, cache):
    plant(monkeypatch.setattr, ["fast"])
    first, second = start(), start()
    assert (second.timer.measured, second.ops.menus.choices, second.card) == ([], first.ops.menus.choices, first.card)
    for path in cache.iterdir():
        path.write_bytes(path.read_bytes().replace(b"fast", b"slow"))
    assert start().timer.measured == start(card="another").timer.measured == first.timer.measured
    monkeypatch.setattr(store, "_code_digest", lambda: "a later version")
    assert start().timer.measured == first.timer.measured
    monkeypatch.setenv("PHALANX_KERNEL_CACHE", str(next(cache.iterdir()) / "under a file"))
    assert start().ops.menus.choices == first.ops.menus.choices


def test_a_cached_winner_that_is_wrong_on_this_rank_is_not_used(start, monkeypatch):
    plant(monkeypatch.setattr, ["1:wrong", "fast"])
    assert (
        start(lambda name, size: {"slow": 1, "fast": 0.5, "wrong": 0.1}[name]).ops.menus.choices[LARGE][0][1] == "wrong"
    )
    plant(monkeypatch.setattr, ["1:wrong", "fast"], rank=1)
    assert start().ops.menus.choices[LARGE] == [(40, "fast")]


def test_a_replacement_runs_each_winner_and_times_nothing_and_a_join_overrules_a_load(start, monkeypatch):
    plant(monkeypatch.setattr, ["fast", "other", "raises"])

    def table(name, **fields):
        return pb.Tuning(choices={LARGE: pb.Choice(ranges=[pb.ChosenRange(largest=40, candidate=name)])}, **fields)

    replacement = start(given=table("other"), compiles=True)
    assert not replacement.timer.measured and replacement.heard.tried == {"", "linear/timing", "linear/other"}
    (tuner := start()).adopt(table("other", may_time=True), tuner.heard)
    assert tuner.ops.menus.choices == replacement.ops.menus.choices == {LARGE: [(40, "other")]}
    assert start().ops.menus.choices[LARGE] == [(40, "other")]
    with pytest.raises(ZeroDivisionError):
        replacement.adopt(table("raises"), replacement.heard)


def test_the_real_candidates_pass_and_get_real_times(start):
    tuner = start(None)
    assert not tuner.heard.reasons and {"linear/one-stream", "linear/lead-384", "linear/band-64k"} <= tuner.heard.tried
    text = "\n".join(render_card(describe_card(tuner.card, tuner.choices)))
    assert "GB/s" in text and LARGE in text and "% of " in text and "not timed" not in text


def test_only_a_trial_that_hangs_ends_the_process_even_with_the_gil_held():
    code = """if True:
        import ctypes, signal
        from phalanx.shard.device.alarm import dying_after
        with dying_after(100): pass
        print(signal.getitimer(signal.ITIMER_REAL)[0], flush=True)
        with dying_after(0.05): ctypes.PyDLL(None).sleep(60)
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (result.stdout, result.returncode) == ("0.0\n", -signal.SIGALRM)
