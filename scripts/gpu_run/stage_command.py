"""A bundle's `run STAGE OUTPUT_FOLDER`."""

import argparse
import json
import os
import sys
import tempfile
import zipfile
from datetime import UTC, datetime
from pathlib import Path

from gpu_run import plan
from gpu_run.environment import REHEARSAL_VARIABLE, step_environment
from gpu_run.files import BoundedFile, Terminal
from gpu_run.machine import examine
from gpu_run.runner import Runner
from gpu_run.verdicts import FAILED, PASSED, SKIPPED, Verdict, overall

ROOT = Path(__file__).resolve().parents[2]
BUNDLE = ROOT.parent

LIMIT_S = 510
"""Leaves half a minute of the nine to kill what is left, and to delete the benchmark's weights."""

_REHEARSAL = "a REHEARSAL on CPU shards, since there is no GPU. NO GPU TEST RAN."


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="run",
        description="Checks Phalanx on this machine's GPU, with no network and no install. A stage takes 9 minutes at "
        "most.\nSet PYTHON if python3 is not the interpreter that has torch.",
        epilog="stages:\n" + "\n".join(f"  {stage}  {what}" for stage, what in plan.STAGES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stage", type=int, choices=plan.STAGES, metavar="STAGE", help="1, 2, 3 or 4")
    parser.add_argument("output", type=Path, metavar="OUTPUT_FOLDER", help="the stages may share one")
    parser.add_argument("--time-limit", type=int, default=LIMIT_S, metavar="SECONDS", help=f"default: {LIMIT_S}")
    arguments = parser.parse_args()
    if arguments.time_limit < 1:
        parser.error("--time-limit must be 1 or more")
    arguments.output = arguments.output.resolve()
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=arguments.output).close()
    except OSError as error:
        parser.error(f"cannot write to the folder {arguments.output}: {error.strerror}")
    if earlier := sorted(arguments.output.glob(f"stage{arguments.stage}-*")):
        parser.error(f"{earlier[0]} is from an earlier run; move that stage's files away, or choose another folder")
    return arguments


def run_stage(arguments: argparse.Namespace, runner: Runner, scratch: Path) -> bool:
    """Returns whether it was a rehearsal."""
    # A wheel that holds a compiled module cannot be imported where it lies.
    for wheel in BUNDLE.glob("wheels/*.whl"):
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch / "site")
        except (OSError, zipfile.BadZipFile) as error:
            runner.conclude("wheels", Verdict(FAILED, f"cannot unpack {wheel} into {scratch}: {error}"))
            return False
    environment = step_environment(os.environ, [ROOT, ROOT / "scripts", scratch / "site"])
    # Kernels that were timed on a shared card must not become the choices of this user's later servers.
    environment["PHALANX_KERNEL_CACHE"] = str(scratch / "kernels")
    machine = examine(runner, [sys.executable], environment)
    problems = "; ".join(filter(None, [machine.problem, *machine.unmet]))
    runner.conclude("versions", Verdict(FAILED if problems else PASSED, problems), machine.description)
    if machine.problem:
        # A rehearsal here would hide the problem, and the doctor may find its cause.
        runner.run([plan.doctor_step(machine, "cuda")], environment, lanes=1)
        return False
    if is_rehearsal := not machine.memories_gib:
        runner.conclude("GPU", Verdict(SKIPPED, f"this is {_REHEARSAL}"))
        environment[REHEARSAL_VARIABLE] = "1"
    for steps in plan.stage_rounds(arguments.stage, ROOT, machine, arguments.output, scratch, arguments.time_limit):
        runner.run(steps, environment, machine.lanes)
    return is_rehearsal


def main() -> int:
    arguments = parse()
    stage, output = arguments.stage, arguments.output
    report_file, log_file = (BoundedFile(output / f"stage{stage}-{name}.txt") for name in ("report", "log"))
    terminal = Terminal()

    def report(text: str) -> None:
        report_file.write(text)
        terminal.write(text)

    source = json.loads((BUNDLE / "bundle.json").read_text())["source"]
    title = f"Stage {stage}: {plan.STAGES[stage]}\nPhalanx {source}, at {datetime.now(UTC):%Y-%m-%d %H:%M} UTC\n"
    terminal.write(title)

    def summarise(summary: str, state: str = f"Stage {stage} has not finished.") -> None:
        report_file.set_head(f"{title}\n{state}\n{summary}\nThe steps, as they ran:\n")

    with tempfile.TemporaryDirectory(prefix="phalanx-", ignore_cleanup_errors=True) as scratch:
        runner = Runner(ROOT, Path(scratch), arguments.time_limit, report, log_file.write, summarise)
        runner.stop_on_signals()
        is_rehearsal = run_stage(arguments, runner, Path(scratch))
        # That the versions are right does not make a pass of a stage that ran nothing else.
        word = overall([one for name, one in runner.verdicts.items() if name != "versions" or one.word == FAILED])
        ending = f", as {_REHEARSAL}" if is_rehearsal else "."
        state = f"Stage {stage} {word} in {runner.elapsed_s:.0f} s{ending}"
        summarise(runner.summary(), state)
        # A terminal shows its last lines, and a file its first.
        terminal.write(f"{runner.summary()}\n{state}\n")
    terminal.close()
    return int(word == FAILED)


if __name__ == "__main__":
    sys.exit(main())
