"""Compares held weights with their checksums, in the background and at a steady pace."""

import itertools
import threading
import time
from collections.abc import Callable

from phalanx.host.logs import log
from phalanx.shard.held.held_set import HeldSet, Stretch

_CORE_SHARE = 0.01
_LONGEST_PASS_S = 45
"""Damage must be found within a minute, even where that takes more than the share."""
_STOP_WAIT_S = 1


class Scrubber:
    def __init__(self, held: HeldSet, interval_s: float, cores: int, on_damage: Callable[[str], None]) -> None:
        """Reads everything once in `interval_s`, or in up to 45 s if that would take over 1% of `cores`.

        `on_damage` is called at most once, from the scrubber's thread.
        """
        self._stopped = threading.Event()
        arguments = held, interval_s, _CORE_SHARE * max(cores, 1), on_damage
        self._thread = threading.Thread(target=self._run, args=arguments, name="scrubber", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """The thread keeps the chunks mapped until it ends."""
        self._stopped.set()
        self._thread.join(_STOP_WAIT_S)

    def _run(self, held: HeldSet, interval_s: float, share: float, on_damage: Callable[[str], None]) -> None:
        count = len(held.stretches)
        pace_s = wait_s = interval_s / count
        # The clock says where to begin, so that workers which each live briefly still cover everything between them.
        first, began = int(time.monotonic() / pace_s), time.thread_time()
        for done in itertools.count(1):
            if self._stopped.wait(wait_s):
                return
            wall, cpu = time.monotonic(), time.thread_time()
            stretch = held.stretches[(first + done) % count]
            # A second reading tells damaged memory from one wrong read.
            if _differs(held, stretch) and _differs(held, stretch):
                where = f"bytes {stretch.start:,} to {stretch.stop:,} of chunk {stretch.chunk}"
                on_damage(f"The weights in memory no longer match their checksums, in {where}.")
                return
            wait_s = pass_s(interval_s, count * (time.thread_time() - cpu), share) / count - (time.monotonic() - wall)
            if done == count and (taken_s := pass_s(interval_s, time.thread_time() - began, share)) > 1.25 * interval_s:
                log.info("Checking the weights less often, to spare the cores", interval_s=round(taken_s, 1))


def pass_s(interval_s: float, cpu_s: float, share: float) -> float:
    """How long a pass over the weights lasts, if it takes `cpu_s` of work and should use that share of a core."""
    return max(interval_s, min(cpu_s / share, _LONGEST_PASS_S))


def _differs(held: HeldSet, stretch: Stretch) -> bool:
    try:
        return held.chunks[stretch.chunk].checksum(stretch.start, stretch.stop) != stretch.checksum
    except Exception as error:
        # A stuck or broken device is not damage. The watchdog or the next step reports it.
        log.debug("Could not check some weights", problem=str(error))
        return False
