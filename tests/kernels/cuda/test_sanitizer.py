"""Reruns some tests of every kernel under NVIDIA's compute-sanitizer."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
SHARED_MEMORY_TESTS = [
    "test_ops.py::test_add_norm[True-577-0-torch.float16]",
    "test_ops.py::test_add_norm[True-8200-0-torch.float16]",
    "test_ops.py::test_add_layer_norm[True-577-0-torch.float16]",
    "test_sample.py::test_the_cut_off_tells_neighbouring_floats_apart_and_keeps_ties",
    "test_recurrent.py::test_scans[delta_rule-torch.bfloat16-128x128-0]",
    "test_recurrent.py::test_scans[selective_scan-torch.float16-256x80-0]",
    "test_latent.py::test_selection_in_a_context_of_several_spans",
]
TESTS = {
    "memcheck": [
        *SHARED_MEMORY_TESTS,
        "test_ops.py::test_embed",
        "test_ops.py::test_silu_gate",
        "test_ops.py::test_gelu",
        "test_ops.py::test_norm_heads",
        "test_ops.py::test_rope_store",
        "test_ops.py::test_sigmoid_gate_and_squared_relu",
        "test_ops.py::test_norm_groups_gives_the_same_bits_on_a_rank_with_part_of_a_group",
        "test_recurrent.py::test_convolutions",
        "test_recurrent.py::test_scans[delta_rule-torch.float32-7x5-0]",
        "test_experts.py::test_biased_routing_matches_the_reference",
        "test_experts.py::test_float_linear_keeps_float32_and_gives_the_same_bits_in_any_batch",
        "test_mirror.py::test_copy",
        "test_fp8_cache.py::test_storing_attending_and_copying[torch.float16-True-2-80]",
        "test_latent.py::test_rotate_changes_only_the_end_of_each_head",
        "test_latent.py::test_head_linear",
        "test_latent.py::test_scale_choices",
        "test_latent.py::test_long_contexts_are_split_and_merged",
        "test_row_scales.py::test_experts_have_their_own_scales_and_keep_their_size",
        "test_quantized.py::test_each_tile_on_a_ragged_shape[torch.float16-3]",
        "test_sample.py::test_a_large_vocabulary_with_settings_for_each_row",
        "test_attention.py::test_prefill_and_decode_in_one_batch[torch.float16-5-1-80]",
        "test_attention.py::test_prefill_and_decode_in_one_batch[torch.float16-2-2-128]",
        "test_attention.py::test_long_decodes_are_split_and_merged",
        "test_deterministic.py::test_linear[torch.float16-70-75-203-True]",
    ],
    # Triton places its own barriers, so only the .cu files can have races of our making.
    "racecheck": SHARED_MEMORY_TESTS,
}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU; the emulator has AddressSanitizer")
@pytest.mark.parametrize("tool", TESTS)
def test_compute_sanitizer_finds_nothing(tool):
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not sanitizer:
        pytest.skip(f"compute-sanitizer is not on PATH or in {toolkit}; it comes with the CUDA toolkit")
    # The bindings probe the driver for functions that it may lack, and imports can outlast the tool's patience.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no", "--launch-timeout", "0"]
    # With torch's allocator, an overrun would land in another tensor of the same allocation and go unseen.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    tests = [f"{HERE}/{test}" for test in TESTS[tool]]
    command = [sanitizer, *options, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    report = result.stdout + result.stderr
    if "Device not supported" in report:
        pytest.skip(f"{sanitizer} does not support this GPU, or may not debug it here")
    assert result.returncode == 0, report
    assert re.search(r"SUMMARY: 0 (errors|hazards)", report), report
    assert " passed" in report
