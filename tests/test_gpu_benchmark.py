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

from phalanx.flags import flag_fields, flag_name
from phalanx.scheduler.config import Config

FOLDER = Path(__file__).parent.parent / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


def test_a_rehearsal_measures_everything_and_leaves_nothing(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    flags = ["--shape", "tiny", "--device", "cpu", "--engines", "default", "transformers", "--output-json", "out.json"]
    environment = {**os.environ, "TMPDIR": str(scratch), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, FOLDER / "gpu.py", *flags]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert set(results["shares"]) == {"decode", "prefill", "attention", "idle"}
    assert 0 < results["shares"]["idle"] < 1
    assert set(results["default"]) - set(results["transformers"]) == {"ready_s", "idle"}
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
    results, failed = load("gpu").measure(parts, 540)
    assert results == {name: {"figure": 1} for name in ("breaks", "works", "hangs")}
    assert failed == ["breaks", "hangs", "late"]


def test_idle_time_is_what_no_kernel_covers(load):
    start, stop = [(-900, -800), (-700, -600)], [(900, 901), (950, 951)]
    middle = [(0, 100), (10, 20), (101, 150), (180, 200)]
    idle = load("gpu_bench.profiled_worker").summarise(stop + middle + start, 1, 1)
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
    assert table.count("not measured") == 2
    assert ": met" not in render(results, dataclasses.replace(shape, layers=40), judged=False)
