"""phalanx doctor"""

import argparse
from collections import Counter
from dataclasses import dataclass

from phalanx.doctor.examination import Examination
from phalanx.doctor.verdicts import Diagnosis
from phalanx.host.flags import add_flags, check_flags, flag, read_flags
from phalanx.host.processes import interrupt_on_stop_signals

_INDENT = "\n" + " " * 18


@dataclass(frozen=True)
class DoctorFlags:
    tensor_parallel_size: int = flag(1, "the shards to check together", minimum=1, maximum=64, short="-tp")
    device: str = flag("auto", "auto checks what `phalanx serve` would use", choices=("auto", "cuda", "cpu"))
    timeout_s: float = flag(120, "the time that each phase may take", minimum=1)
    tune_kernels: bool | None = flag(
        None, "time the kernels of a made-up layer, and show the fastest (default: on with GPUs)"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, DoctorFlags)


def run(arguments: argparse.Namespace) -> int:
    """Exits with 0 only if no check fails."""
    flags = DoctorFlags(**read_flags(DoctorFlags, arguments))
    check_flags(flags)
    # So that the probes are killed, and waited for, on the way out.
    interrupt_on_stop_signals()
    levels: Counter[str] = Counter()

    def report(verdict: Diagnosis) -> None:
        levels[verdict.level] += 1
        lines = [*verdict.finding.splitlines(), *([f"Fix: {verdict.fix}"] if verdict.fix else [])]
        print(f"{verdict.level:<6}{verdict.check:<12}{_INDENT.join(lines)}", flush=True)

    device = Examination(flags.tensor_parallel_size, flags.device, flags.timeout_s, report, flags.tune_kernels).run()
    if levels["FAIL"]:
        print("\nNot ready. Checks that need a failed one were not run.")
        return 1
    warnings = f" Warnings: {levels['warn']}." if levels["warn"] else ""
    print(f"\nReady to serve with --device {device} --tensor-parallel-size {flags.tensor_parallel_size}.{warnings}")
    return 0
