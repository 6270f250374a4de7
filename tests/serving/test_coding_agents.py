"""Codex CLI, Claude Code and opencode, unchanged. Run them with `scripts/test -m large`; they need npm."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.serving.coding_agents import AGENTS, MANUAL

pytestmark = [pytest.mark.large, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """A PATH that has the versions which the manual names."""
    folder, packages = tmp_path_factory.mktemp("npm"), re.findall(r"`(\S+@[\d.]+)`", MANUAL)
    assert len(packages) == 3
    subprocess.run(["npm", "install", "--prefix", folder, "--no-audit", "--no-fund", *packages], check=True)
    yield f"{folder}/node_modules/.bin:{Path(shutil.which('node')).parent}:{os.defpath}"
    # They take over a gigabyte, and pytest keeps its folders.
    shutil.rmtree(folder)


@pytest.mark.parametrize("agent", AGENTS)
def test_a_turn_of_tool_calls_finishes_with_a_shard_killed_in_it(agent, programs, tmp_path):
    isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    command = [*isolated, sys.executable, "-m", "tests.serving.coding_agents", agent, programs, tmp_path]
    environment = {"HOME": str(tmp_path), "PATH": f"{os.defpath}:/usr/sbin:/sbin", "PHALANX_STANDBY": "0"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True)
