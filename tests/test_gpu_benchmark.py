"""benchmarks/gpu.py, rehearsed on the CPU so that no GPU's time goes on a typo."""

import dataclasses
import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from phalanx.host.flags import flag_fields, flag_name
from phalanx.scheduler.config import Config

FOLDER = Path(__file__).parent.parent / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


@pytest.mark.slow
def test_a_rehearsal_measures_everything_and_leaves_nothing(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    flags = ["--shape", "tiny", "--device", "cpu", "--engines", "default", "transformers", "--output-json", "out.json"]
    environment = {**os.environ, "TMPDIR": str(scratch), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, FOLDER / "gpu.py", *flags]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert set(results["shares"]) == {"decode", "prefill", "attention", "idle", "mixed_idle"}
    assert 0 < results["shares"]["idle"] < 1
    assert 0 < results["shares"]["mixed_idle"] < 1
    ours = results["default"]
    only_ours = set(ours) - set(results["transformers"]) - {"self_check_s"}
    assert only_ours == {"ready_s", "idle", "mixed_tokens_per_s", "mixed_idle", "recovery_pause_s", "recovery"}
    assert (ours["idle"]["prefill_step_share"], ours["idle"]["sequences_per_step"]) == (0, 4)
    assert 0 < ours["mixed_idle"]["prefill_step_share"] < 0.5
    assert 1 < ours["mixed_idle"]["sequences_per_step"] <= 4
    # The new worker has to import torch, which takes far longer than any step.
    assert ours["recovery_pause_s"] > 0.2
    assert ours["recovery"]["recomputed_tokens"] == 0 < ours["recovery"]["kept_tokens"]
    assert "not measured" not in result.stdout
    assert not list(scratch.glob("phalanx-*"))


def test_the_other_modes_are_flags_of_serve(load):
    wanted = {flag for flags in load("gpu").MODES.values() for flag in flags}
    assert wanted == {"--deterministic", "--enforce-eager"} & set(map(flag_name, flag_fields(Config)))


def test_figures_outlive_a_failure_and_the_time_limit(load, monkeypatch):
    handlers = {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setattr(signal, "alarm", lambda _: None)

    def part(then):
        yield "figure", 1
        then()

    parts = {
        "breaks": lambda: part(lambda: 1 / 0),
        "works": lambda: part(lambda: None),
        "hangs": lambda: part(lambda: handlers[signal.SIGALRM](signal.SIGALRM, None)),
        "late": lambda: part(lambda: None),
    }
    saved = []
    results, failed = load("gpu").measure(parts, 540, lambda results, failed: saved.append((list(results), failed)))
    assert saved[1] == (["breaks", "works"], ["breaks", "works", "hangs", "late"])
    assert saved[2] == (["breaks", "works", "hangs"], ["breaks", "hangs", "late"])
    assert results == {name: {"figure": 1} for name in ("breaks", "works", "hangs")}
    assert failed == ["breaks", "hangs", "late"]


def test_a_fallback_is_recorded_and_fails_the_run(load):
    engines, shape = load("gpu_bench.engines"), load("gpu_bench.shape").SHAPES["tiny"]
    good = {"epoch": 1, "shards": [{"kernels": "cuda"}], "fallbacks": {}}
    replaced = good | {"fallbacks": {"attention": "it differs from the reference"}}
    figures = [("ready_s", 1), ("batch_tokens_per_s", 2), ("decode_tokens_per_s", 3)]
    found = list(engines.checked(iter(figures), iter([good, replaced, replaced]).__next__))
    assert found == [figures[0], ("fallbacks", replaced["fallbacks"]), *figures[1:]]
    assert "FAILED: the default server" in load("gpu_bench.report").render({"default": dict(found)}, shape, True)
    engines.refuse_fallbacks(good)
    for status, named in (replaced, "attention"), (good | {"shards": [{"kernels": "reference"}]}, "plain torch"):
        with pytest.raises(RuntimeError, match=named):
            engines.refuse_fallbacks(status)


def test_a_figure_that_a_recovery_spoilt_is_dropped(load):
    figures = load("gpu_bench.engines").checked(iter([("batch_tokens_per_s", 2)]), lambda: {"epoch": 2})
    with pytest.raises(RuntimeError, match="A shard failed before batch_tokens_per_s"):
        next(figures)


def test_idle_time_is_what_no_kernel_covers(load):
    start, stop = [(-900, -800), (-700, -600)], [(900, 901), (950, 951)]
    middle = [(0, 100), (10, 20), (101, 150), (180, 200)]
    idle = load("gpu_bench.profiled_worker").summarise(stop + middle + start)
    assert (idle["share"], idle["long_gap_share"]) == (31 / 200, 30 / 200)


def test_the_targets_are_judged_on_the_work_of_llama_3_8b(load):
    shape = load("gpu_bench.shape").SHAPES["llama-3-8b"]
    norms = (2 * shape.layers + 1) * shape.hidden
    assert shape.layer_weights + 2 * shape.vocabulary * shape.hidden + norms == 8_030_261_248
    assert shape.kv_bytes(64 * 2048) == 512 << 20
    results = {
        "limits": {"bytes_per_s": 3e12, "flops_per_s": 7e14},
        "default": {"decode_tokens_per_s": 170, "prefill_tokens_per_s": 28_000},
    }
    render = load("gpu_bench.report").render
    table = render(results, shape, judged=True)
    assert "| 85.2% | at least 80%: met |" in table
    assert "| 60.1% | at least 65%: MISSED |" in table
    assert table.count("not measured") == 3
    assert ": met" not in render(results, dataclasses.replace(shape, layers=40), judged=False)
