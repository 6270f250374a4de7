"""Finds out whether this machine has a GPU, and which Python can use it."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpu_run.runner import Runner

_QUERY = ("--query-gpu=name,driver_version,memory.total,compute_mode", "--format=csv,noheader")
_DRIVER_LIMIT_S, _IMPORT_LIMIT_S = 20, 120
_ANSWER = '{"memories_gib"'


@dataclass(frozen=True)
class Machine:
    python: str
    description: str
    memories_gib: Sequence[float] = ()
    """Of each GPU that torch can use."""
    has_torch: bool = False
    has_card: bool = False
    """Whether the driver's tool lists a GPU, or hangs in trying."""
    unmet: Sequence[str] = ()

    @property
    def problem(self) -> str:
        """Why nothing can be run as it should be, if that is so."""
        if self.has_card and not self.memories_gib:
            return (
                f"this machine has a GPU, but torch in {self.python} cannot use it. Install torch's CUDA wheel, in a "
                "build that the driver supports, and check CUDA_VISIBLE_DEVICES"
            )
        if not self.has_torch:
            return f"{self.python} cannot import torch and list its GPUs. Set PYTHON to an interpreter that can"
        return ""

    @property
    def lanes(self) -> int:
        """A step with a server keeps about two cores busy."""
        return min(8, (len(os.sched_getaffinity(0)) + 3) // 2)


def examine(runner: Runner, pythons: Sequence[str], environment: Mapping[str, str]) -> Machine:
    """With the first of the interpreters that can use a GPU, or else the first that has torch."""
    has_card, cards = False, "nvidia-smi is not installed\n"
    if tool := shutil.which("nvidia-smi"):
        code, cards = runner.ask([tool, *_QUERY], environment, _DRIVER_LIMIT_S)
        # It says this when a card is there, but its driver was updated and the machine not restarted.
        has_card = code is None or (code == 0 and bool(cards.strip())) or "version mismatch" in cards
        cards = "nvidia-smi did not answer\n" if code is None else cards
    tried = []
    for python in pythons:
        tried.append(_probe(runner, python, environment))
        if tried[-1].memories_gib:
            break
    best = max(tried, key=lambda machine: (bool(machine.memories_gib), machine.has_torch))
    description = f"GPUs (name, driver, memory, compute mode): {cards}{best.description}"
    return replace(best, has_card=has_card, description=description)


def _probe(runner: Runner, python: str, environment: Mapping[str, str]) -> Machine:
    code, output = runner.ask([python, "-m", "gpu_run.probe"], environment, _IMPORT_LIMIT_S)
    lines = output.splitlines(keepends=True)
    description = "".join(line for line in lines if not line.startswith(_ANSWER))
    if answers := [line for line in lines if line.startswith(_ANSWER)]:
        return Machine(python, description, has_torch=True, **json.loads(answers[-1]))
    return Machine(python, description + ("It got no further in the time allowed.\n" if code is None else ""))
