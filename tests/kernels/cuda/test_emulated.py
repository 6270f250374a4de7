"""Runs the GPU tests of this folder on the host.

They get a process of their own, because AddressSanitizer, the stand-in driver and Triton's interpreter must each be
in place before the first import, and cannot be taken out again.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.cuda.emulator.build import build, fill_kernel_cache, sanitizer_environment
from tests.kernels.cuda.test_sanitizer import TESTS as SANITIZED


@pytest.mark.timeout(1560)
@pytest.mark.skipif(not shutil.which("g++"), reason="the emulator is built with g++")
@pytest.mark.parametrize(
    "marks",
    [
        pytest.param("gpu and not large", marks=pytest.mark.slow, id="usual"),
        pytest.param("gpu and large", marks=pytest.mark.large, id="sweeps"),
    ],
)
def test_the_gpu_tests_pass_on_the_emulator(tmp_path, monkeypatch, marks):
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("triton")
    monkeypatch.setenv("PHALANX_KERNEL_CACHE", str(tmp_path / "cache"))
    fill_kernel_cache()
    build(tmp_path)
    environment = {
        **os.environ,
        **sanitizer_environment(),
        "PHALANX_TEST_EMULATOR": str(tmp_path),
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    # Capturing at the level of file descriptors would swallow a sanitizer's report.
    options = ["-m", marks, "-v", "--capture=sys", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/run"]
    command = [sys.executable, "-m", "pytest", *options, Path(__file__).parent]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1500)
    assert result.returncode == 0, result.stdout + result.stderr
    # Nothing else would notice, short of a GPU, that one of these had been renamed.
    passed = [line for line in result.stdout.splitlines() if " PASSED" in line]
    for test in SANITIZED["memcheck"] if "not large" in marks else ():
        assert any(test in line for line in passed), test
