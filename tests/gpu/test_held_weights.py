"""What the driver must do for held weights, and no document promises. test_pauses.py has them in a server."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.gpu.serving import REHEARSAL

_HOLDER = """
import socket, sys
ours = socket.socket(fileno=int(sys.argv[1]))
fds = socket.recv_fds(ours, 1, 1)[1]
while ours.recv(1):
    socket.send_fds(ours, [b"."], fds)
"""


def drill(environment):
    """Between two workers, a bare Python process is all that keeps the memory. Returns what the last worker said."""
    ours, theirs = socket.socketpair()

    def worker(role):
        command = sys.executable, "-m", "tests.gpu.held_drill", role, str(ours.fileno())
        options = {"cwd": Path(__file__).parents[2], "env": os.environ | environment, "pass_fds": [ours.fileno()]}
        return subprocess.run(command, capture_output=True, text=True, timeout=90, check=False, **options)

    holding = sys.executable, "-S", "-c", _HOLDER, str(theirs.fileno())
    with theirs, subprocess.Popen(holding, pass_fds=[theirs.fileno()]), ours:
        creator = worker("create")
        assert creator.returncode == -signal.SIGKILL, creator.stderr
        ours.send(b".")
        writer = worker("write")
        assert "Writing" in writer.stdout, writer.stderr
        assert writer.returncode == -signal.SIGSEGV or "illegal memory access" in writer.stderr, writer.stderr
        ours.send(b".")
        reader = worker("read")
        assert reader.returncode == 0, reader.stderr
    return reader.stdout.strip()


@pytest.mark.gpu
def test_weights_survive_a_kill_and_a_stray_write_and_a_flipped_bit_is_found(tell):
    if not (REHEARSAL or torch.cuda.is_available()):
        pytest.skip("needs an NVIDIA GPU")
    tell(f"held weights: {drill({})}")


@pytest.mark.large
def test_the_drill_passes_on_the_stand_in():
    pytest.importorskip("cuda.bindings")
    assert drill({"PHALANX_TEST_REHEARSAL": "1"}).startswith("Mapped")
