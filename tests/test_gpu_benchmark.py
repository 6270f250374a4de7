"""benchmarks/gpu.py, rehearsed on the CPU so that no GPU's time goes on a typo."""

import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from phalanx.host.flags import flag_fields, flag_name
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.shard.models import describe
from phalanx.shard.runner.runner import Runner
from phalanx.shard.weights.checkpoint import Checkpoint

FOLDER = Path(__file__).parent.parent / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


def rehearse(folder, *flags, shape="tiny"):
    """What the benchmark printed, and its results."""
    (scratch := folder / "scratch").mkdir(exist_ok=True)
    environment = {**os.environ, "TMPDIR": str(scratch), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    environment["PHALANX_KERNEL_CACHE"] = str(folder / "kernels")
    command = [sys.executable, FOLDER / "gpu.py", "--shape", shape, "--device", "cpu", "--output-json", "out.json"]
    result = subprocess.run([*command, *flags], cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not list(scratch.glob("phalanx-*"))
    return result.stdout, json.loads((folder / "out.json").read_text())["results"]


@pytest.mark.large
def test_a_rehearsal_measures_everything_and_leaves_nothing(tmp_path):
    printed, results = rehearse(tmp_path, "--engines", "default", "transformers")
    assert set(results["shares"]) == {"decode", "prefill", "attention", "idle", "mixed_idle"}
    assert 0 < results["shares"]["idle"] < 1
    assert 0 < results["shares"]["mixed_idle"] < 1
    ours = results["default"]
    only_ours = set(ours) - set(results["transformers"]) - {"self_check_s", "tuning"}
    assert only_ours == {"ready_s", "idle", "mixed_tokens_per_s", "mixed_idle", "recovery_pause_s", "recovery"}
    assert (ours["idle"]["prefill_step_share"], ours["idle"]["sequences_per_step"]) == (0, 4)
    assert 0 < ours["mixed_idle"]["prefill_step_share"] < 0.5
    assert 1 < ours["mixed_idle"]["sequences_per_step"] <= 4
    # The new worker has to import torch, which takes far longer than any step.
    assert ours["recovery_pause_s"] > 0.2
    assert ours["recovery"]["recomputed_tokens"] == 0 < ours["recovery"]["kept_tokens"]
    assert printed.count("\nResult: batch-1 decode, of the measured bandwidth: ") == 1
    assert set(results["ratios"]["transformers"]) == {"decode", "prefill", "batch"}


@pytest.mark.large
def test_a_brief_run_takes_the_checkpoints_that_were_prepared(tmp_path):
    def written():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "kept").rglob("*")}

    flags = "--brief", "--checkpoints", "kept"
    _, results = rehearse(tmp_path, *flags, "--prepare", shape="tiny-experts")
    assert list(results["ahead"]) == ["default", "fp8", "deterministic"]
    before = written()
    printed, results = rehearse(tmp_path, *flags, shape="tiny-experts")
    cases = results["fp8"]["tuning"]["cards"][0]["cases"]
    assert cases and all(case in printed for case in cases)
    assert before and written() == before
    assert {name: len(ratios) for name, ratios in results["ratios"].items()} == {"fp8": 3, "deterministic": 3}


@pytest.mark.parametrize("shape", ["tiny", "tiny-experts"])
def test_the_fp8_checkpoints_are_the_same_model_and_allow_fp8_activations(load, tmp_path, shape):
    module = load("gpu_bench.checkpoints")
    models = module.Checkpoints(tmp_path, load("gpu_bench.shape").SHAPES[shape], torch.device("cpu"), "bfloat16")
    held = {}
    for coding in module.CODINGS:
        folder, ops = models.get(coding), CpuOps(torch.bfloat16, 1)
        files, config = sorted(folder.glob("*.safetensors")), (folder / "config.json").read_text()
        size = sum(file.stat().st_size for file in files)
        assert size == pytest.approx(module.checkpoint_bytes(models.shape, coding), rel=0.03)
        checkpoint = Checkpoint(files, lambda done, total: None)
        wanted = pb.Slice(size=1, max_model_len=64, max_num_batched_tokens=32, max_num_seqs=2, config_json=config)
        Runner(wanted, describe(config, ""), checkpoint, ops, None)
        checkpoint.refuse_unread()
        assert ops.fp8_inputs == (coding != "16-bit")
        held[coding] = load_file(folder / "model-1.safetensors")
    name = "model.layers.0.self_attn.q_proj.weight"
    blocks = held["fp8"][f"{name}_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    for coding, scales in ("fp8", blocks), ("fp8-rows", held["fp8-rows"][f"{name}_scale"]):
        torch.testing.assert_close(
            held[coding][name].float() * scales, held["16-bit"][name].float(), atol=1e-5, rtol=0.07
        )


def test_the_choices_and_the_rated_bandwidth_come_from_the_status(load):
    timings = [
        {"seconds": 1, "default_seconds": 1, "rounds_inputs": False},
        {"seconds": 1, "default_seconds": 2, "rounds_inputs": True},
    ]
    cases = {"linear": {"from_cache": False, "partial": True, "ranges": [{"timings": timings}]}}
    cards = [{"bytes_per_s": 3.35e12, "cases": cases}]
    tuning = {"enabled": True, "seconds": 12.34, "passed_over": {"linear/wide": "it is wrong"}, "cards": cards}
    results = {"default": {"ready_s": 40, "tuning": tuning, "decode_tokens_per_s": 170}}
    assert list(load("gpu_bench.report").headlines(results, load("gpu_bench.shape").SHAPES["llama-3-8b"])) == [
        "batch-1 decode, of the card's rated bandwidth: 76.3%",
        "default: ready in 40 s; choosing kernels took 12.3 s for 1 cases (0 cached, 1 unfinished); of 2 sizes, 1 beat "
        "their default kernel and 1 multiply in FP8; PASSED OVER linear/wide: it is wrong",
    ]


def test_timings_wait_until_no_more_graphs_are_captured(load, monkeypatch):
    engines, counts = load("gpu_bench.engines"), iter([0, 3, 7, 7, 8])
    monkeypatch.setattr(engines, "_QUIET_S", 0)
    engines.wait_for_captures(counts.__next__)
    assert list(counts) == [8]


def test_the_other_modes_are_flags_of_serve(load):
    wanted = {flag for mode in load("gpu").MODES.values() for flag in mode.flags}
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
    assert "FAILED: the default server" in load("gpu_bench.report").render({"default": dict(found)}, shape)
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


def test_the_figures_count_the_work_of_the_published_models(load):
    shape = load("gpu_bench.shape").SHAPES["llama-3-8b"]
    norms = (2 * shape.layers + 1) * shape.hidden
    assert shape.layer_weights + 2 * shape.vocabulary * shape.hidden + norms == 8_030_261_248
    assert shape.kv_bytes(64 * 2048) == 512 << 20
    results = {
        "limits": {"bytes_per_s": 3e12, "flops_per_s": 7e14},
        "default": {"decode_tokens_per_s": 170, "prefill_tokens_per_s": 28_000},
        "fp8": {"decode_tokens_per_s": 272, "prefill_tokens_per_s": 35_000},
        "deterministic": {"decode_tokens_per_s": 153},
    }
    assert list(load("gpu_bench.report").headlines(results, shape))[1:] == [
        "batch-1 decode, of the measured bandwidth: 85.2% (170 tokens a second)",
        "prefill, of the cuBLAS peak: 60.1% (28,000 tokens a second)",
        "fp8, batch-1 decode: 1.60 times the default's speed",
        "fp8, prefill: 1.25 times the default's speed",
        "deterministic, batch-1 decode: 0.90 times the default's speed",
    ]
    experts = load("gpu_bench.shape").SHAPES["qwen3-30b-a3b"]
    tables = 2 * experts.vocabulary * experts.hidden
    assert [round((weights + tables) / 1e9, 1) for weights in (experts.layer_weights, experts.active_weights)] == [
        30.5,
        3.4,
    ]
