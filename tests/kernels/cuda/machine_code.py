"""Reads cubins with the cuobjdump that Triton ships."""

import re
import subprocess
import tempfile

import pytest


def dump(cubin, option):
    tool = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([tool, option, file.name], text=True)


def usage(cubin):
    """REG, STACK and so on, for the one kernel of a cubin. Spilled registers go on the stack."""
    return {name: int(value) for name, value in re.findall(r"([A-Z]+):(\d+)", dump(cubin, "-res-usage"))}
