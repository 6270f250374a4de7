import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from phalanx.kernels.cuda.compiler import SOURCE_DIR, SOURCES, build_cubin
from tests.kernels.cuda.machine_code import dump, usage

pytest.importorskip("cuda.bindings")
pytestmark = pytest.mark.slow


@pytest.mark.skipif(not shutil.which("g++"), reason="the emulator is built with g++")
def test_the_cases_pass_on_emulated_gpus(tmp_path):
    """They get a process of their own, because cuda.bindings keeps the first driver that it finds."""
    options = "-q", "--capture=sys", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/run"
    command = sys.executable, "-m", "pytest", *options, Path(__file__).with_name("cases.py")
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize("name", ["one_shot_reduce", "one_shot_gather"])
def test_the_machine_code_orders_memory_at_system_scope(name, architecture):
    """The host's memory is too orderly for the emulator to show a missing fence."""
    cubin = build_cubin(SOURCE_DIR / SOURCES[name], torch.bfloat16, architecture)
    code = dump(cubin, "-sass")
    assert usage(cubin)["STACK"] == 0
    # The release's fence, the flags' scope, the acquire's emptying of L1, and whole vectors over the links.
    for instruction in "MEMBAR.ALL.SYS", "STRONG.SYS", "CCTL.IVALL", "STG.E.128":
        assert instruction in code
    # A load through the read-only cache could miss what a peer has written.
    assert ".CONSTANT" not in code
