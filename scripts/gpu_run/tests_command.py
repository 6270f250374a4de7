"""scripts/test-gpu: every test marked gpu, in a checkout. Arguments go to pytest."""

import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpu_run import plan
from gpu_run.environment import REHEARSAL_VARIABLE, step_environment
from gpu_run.machine import examine
from gpu_run.runner import Runner
from gpu_run.verdicts import FAILED, overall

ROOT = Path(__file__).resolve().parents[2]

_LIMIT_VARIABLE = "PHALANX_TEST_GPU_LIMIT"
_NO_GPU = "SKIPPED: there is no NVIDIA GPU. NO GPU TEST RAN."


def candidates() -> list[str]:
    """The development .venv may hold torch's CPU build."""
    names = [os.environ["PYTHON"]] if os.environ.get("PYTHON") else [f"{ROOT}/.venv/bin/python", "python", "python3"]
    return list(dict.fromkeys(os.path.abspath(path) for path in map(shutil.which, names) if path)) or [sys.executable]


def run(runner: Runner, arguments: Sequence[str]) -> int:
    environment = step_environment(os.environ, [ROOT, ROOT / "scripts"])
    machine = examine(runner, candidates(), environment)
    if is_rehearsal := bool(os.environ.get(REHEARSAL_VARIABLE)):
        environment[REHEARSAL_VARIABLE] = "1"
    elif not (machine.has_card or machine.memories_gib):
        print("=" * len(_NO_GPU), _NO_GPU, "=" * len(_NO_GPU), sep="\n")
        return 0
    print(machine.description)
    if machine.problem and not (is_rehearsal and machine.has_torch):
        sys.exit(f"FAILED: {machine.problem}.")

    runner.run(plan.pytest_steps(machine.python, plan.gpu_test_files(ROOT), arguments), environment, machine.lanes)
    if not (verdicts := [verdict for verdict in runner.verdicts.values() if not verdict.is_empty]):
        sys.exit("FAILED: no test was chosen.")
    word = overall(verdicts)
    print(f"{runner.summary()}\n{word} in {runner.elapsed_s:.0f} s{', as a rehearsal on CPU shards' * is_rehearsal}")
    if any("the limit of" in verdict.detail for verdict in verdicts):
        print(f"{_LIMIT_VARIABLE} allows more time.")
    return int(word == FAILED)


def main() -> int:
    limit_s = os.environ.get(_LIMIT_VARIABLE) or "450"
    if not limit_s.isdecimal() or int(limit_s) < 1:
        sys.exit(f"{_LIMIT_VARIABLE} must be a whole number of seconds, not {limit_s!r}.")
    with tempfile.TemporaryDirectory(prefix="phalanx-", ignore_cleanup_errors=True) as scratch:
        runner = Runner(ROOT, Path(scratch), int(limit_s), functools.partial(print, end="", flush=True), lambda _: None)
        runner.stop_on_signals()
        return run(runner, sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
