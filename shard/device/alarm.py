"""A deadline for code that nothing can interrupt, such as a kernel or a compiler."""

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def dying_after(seconds: float) -> Iterator[None]:
    """SIGALRM's default action ends the process, and needs no GIL. A process that handles that signal is left alone."""
    if signal.getsignal(signal.SIGALRM) != signal.SIG_DFL:
        yield
        return
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
