import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("cuda.bindings")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="the emulator is built with g++")]


def test_the_cases_pass_on_an_emulated_gpu(tmp_path):
    """They get a process of their own, because cuda.bindings keeps the first driver that it finds."""
    options = "-q", "--capture=sys", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/run"
    command = sys.executable, "-m", "pytest", *options, Path(__file__).with_name("cases.py")
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
