"""Candidates of the CPU's `linear` that are faster, wrong, raising or crashing. As a module, a worker."""

import os
import signal

from phalanx.shard.worker import worker

VARIABLE = "PLANTED_CANDIDATES"
"""Their names, separated by spaces. "0:crashes" does so only on rank 0, and is slow elsewhere."""
_SLOW_REPEATS = 30


def plant(replace, names, rank=0):
    """The default repeats its work, so that "fast" wins whatever the noise. Each bad candidate is as fast as that."""
    import torch

    from phalanx.kernels.cpu import pacing
    from phalanx.kernels.tuning.menus import Candidate

    def candidates(product, op, weight):
        def run(name, *arguments):
            if name == "raises":
                raise ZeroDivisionError("planted")
            if name == "too-large":
                torch.empty(2**60, dtype=torch.uint8)
            if name == "crashes":
                signal.raise_signal(signal.SIGSEGV)
            for _ in range(_SLOW_REPEATS if name == "slow" else 1):
                out = product(*arguments, paced=None)
            if name == "wrong":
                product.__self__.scale(out, 1.5)
            if name == "last-bit":
                product.__self__.scale(out, 1 + 2**-22)
            return out

        offered = [Candidate("slow", lambda *arguments: run("slow", *arguments), invariant=True)]
        for entry in names:
            only, _, name = entry.rpartition(":")
            does = name if only in ("", str(rank)) else "slow"
            offered.append(Candidate(name, lambda *arguments, does=does: run(does, *arguments), invariant=True))
        return offered

    replace(pacing, "candidates", candidates)


def _new_rank(reporter):
    from phalanx.shard.worker.rank import Rank

    class PlantedRank(Rank):
        def load(self, epoch, load):
            plant(setattr, os.environ[VARIABLE].split(), load.slice.rank)
            super().load(epoch, load)

    return PlantedRank(reporter)


if __name__ == "__main__":
    worker.main(_new_rank)
