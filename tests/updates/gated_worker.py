"""A real worker that files in one folder can slow down, stop in its staging, or leave with no room for two sets."""

import os
import time
from pathlib import Path

from phalanx.shard.worker import worker

GATES_VARIABLE = "PHALANX_TEST_GATES"
_STEP_S = 0.03


def new_rank(reporter):
    from phalanx.shard.worker import memory
    from phalanx.shard.worker.rank import Rank
    from phalanx.shard.worker.stager import Stager

    gates, fits, load = Path(os.environ[GATES_VARIABLE]), memory.fits_second_set, Stager._load

    def load_when_allowed(self, *arguments):
        (gates / "reached").touch()
        while (gates / "stop").exists():
            yield
        yield from load(self, *arguments)

    class SlowRank(Rank):
        def step(self, step):
            if (gates / "slow").exists():
                time.sleep(_STEP_S * (step.run.steps or 1))
            super().step(step)

    memory.fits_second_set = lambda *arguments: fits(*arguments) and not (gates / "full").exists()
    Stager._load = load_when_allowed
    return SlowRank(reporter)


if __name__ == "__main__":
    worker.main(new_rank)
