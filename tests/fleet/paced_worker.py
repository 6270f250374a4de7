"""A real worker that takes as long as one with a real model, and spends that time asleep.

A tiny model would end its streams before a fault could find them, and prefill too quickly for the KV store to be worth
asking.
"""

import time

from phalanx.shard.worker import worker

STEP_S, TOKEN_S = 0.025, 0.0005


def new_rank(reporter):
    from phalanx.shard.worker.rank import Rank

    class PacedRank(Rank):
        def step(self, step):
            time.sleep((STEP_S + TOKEN_S * len(step.token_ids) / 4) * (step.run.steps or 1))
            super().step(step)

    return PacedRank(reporter)


if __name__ == "__main__":
    worker.main(new_rank)
