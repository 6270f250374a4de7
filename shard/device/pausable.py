"""A long computation in torch that is done a little at a time, between steps."""

import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch.overrides import TorchFunctionMode

T = TypeVar("T")
Tick = Callable[[], None]


class _Cancelled(BaseException):
    """Not an Exception, so that the computation's own handlers let it pass."""


class Pausable(Generic[T]):
    """Runs `work` in a thread, but only while its caller waits in `run`, so the two can share the CPU kernels' pool.

    The work can pause whenever it calls the function that it is given, and before each call to torch. Where it pauses
    changes none of its arithmetic.
    """

    def __init__(self, work: Callable[[Tick], T]) -> None:
        self._thread = threading.Thread(target=self._main, args=[work], name="pausable", daemon=True)
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._tick: Tick = lambda: None
        self._pause_at = 0.0
        self._is_cancelled = False
        self._result: T | None = None
        self._error: BaseException | None = None
        self._thread.start()

    def run(self, duration_s: float, tick: Tick) -> T | None:
        """Works for about that long, and calls `tick` as it goes. Returns the result, or None if more is left."""
        self._tick, self._pause_at = tick, time.monotonic() + duration_s
        self._resumed.release()
        self._paused.acquire()
        if error := self._error:
            self._error = None
            raise error
        return self._result

    def cancel(self) -> None:
        """Returns once the work has let go of its memory."""
        self._is_cancelled = True
        self._resumed.release()
        self._thread.join()

    def _main(self, work: Callable[[Tick], T]) -> None:
        try:
            self._await_turn()
            with _BeforeTorchCalls(self._pause_if_due):
                self._result = work(self._on_progress)
        except _Cancelled:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self._paused.release()

    def _on_progress(self) -> None:
        self._tick()
        self._pause_if_due()

    def _pause_if_due(self) -> None:
        if time.monotonic() >= self._pause_at and not self._is_cancelled:
            self._paused.release()
            self._await_turn()

    def _await_turn(self) -> None:
        self._resumed.acquire()
        if self._is_cancelled:
            raise _Cancelled


class _BeforeTorchCalls(TorchFunctionMode):
    """For the thread that enters it. On a large picture, even the norms between two products take seconds."""

    def __init__(self, hook: Tick) -> None:
        super().__init__()
        self._hook = hook

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._hook()
        return function(*args, **(kwargs or {}))
