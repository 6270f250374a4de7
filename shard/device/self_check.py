"""Finds the kernels that cannot be trusted on this machine, before any request depends on them."""

import time
from collections.abc import Callable

from phalanx.errors import ConfigError
from phalanx.host.logs import log
from phalanx.kernels.checks.judge import Disagreement
from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.checks.trials import trials
from phalanx.kernels.tuned import TunedOps
from phalanx.shard.device import devices

_LONGEST_REASON = 500


class FailedChecks(Exception):
    """The slice must be loaded again, with safe paths in place of these."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__("; ".join(f"{path}: {reason}" for path, reason in reasons.items()))
        self.reasons = reasons


def check_kernels(ops: TunedOps, subject: Subject, announce: Callable[[str], None]) -> dict[str, str]:
    """Returns the paths that failed, each with the reason. If any did, the ops and their weights must be made anew.

    `announce` gets each path before its trial, and "" at the end. A trial that ends the process is blamed by that.
    """
    started, replaced, failed, checked = time.monotonic(), frozenset(ops.avoided), {}, set()
    for path, trial in trials(ops, subject):
        announce(path)
        checked.add(path)
        try:
            trial()
        except Exception as error:
            if devices.is_sticky(error) or devices.is_out_of_memory(error):
                raise
            if path in replaced:
                raise ConfigError(
                    f"The kernel {path} failed its self-check, and so did its safe path: {explain(error)}. "
                    "The device or its libraries may be broken; run `phalanx doctor`."
                ) from error
            failed[path] = explain(error)
            ops.avoided.add(path)
    announce("")
    log.info(
        "Checked the kernels", paths=len(checked), failed=len(failed), seconds=round(time.monotonic() - started, 2)
    )
    return failed


def explain(error: Exception) -> str:
    if isinstance(error, Disagreement):
        return str(error)
    return shorten(f"{type(error).__name__}: {error}")


def shorten(reason: str) -> str:
    """A compiler may print its whole input, and every heartbeat carries the reason."""
    text = " ".join(reason.encode(errors="backslashreplace").decode().split())
    half = _LONGEST_REASON // 2
    return text if len(text) <= _LONGEST_REASON else f"{text[:half]} ... {text[-half:]}"
