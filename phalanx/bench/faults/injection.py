"""Asks for faults inside a worker. Only workers started from `faulty_worker` look for these requests."""

import json
from pathlib import Path

from phalanx.bench.deployment import Deployment, wait_for
from phalanx.bench.faults import faulty_worker
from phalanx.shard.service.worker_process import WORKER_MODULE_VARIABLE


class FaultyDeployment(Deployment):
    def __init__(self) -> None:
        super().__init__({WORKER_MODULE_VARIABLE: faulty_worker.__name__})
        self._orders = self.folder / "faults"
        self._orders.mkdir()
        self.environment[faulty_worker.FOLDER_VARIABLE] = str(self._orders)
        self._count = 0

    def inject(self, fault: str, rank: int | None, at: str = "step", *, recurs: bool = False, **marks: int) -> Path:
        """Has a rank (None: any one) suffer the fault when it next gets to `at`.

        That is start, load, join or leave; a kind of step from step_kinds.py; layer-N of any step; or before-restore,
        restore or save, in a copy from or to the mirror. A canary is not a step here, and a run is one. With a
        `token_id` or a `seed`, the fault recurs in every step that is sent that token, or samples with that seed. With
        `recurs`, it does so until the returned file is deleted.
        """
        self._count += 1
        order = self._orders / f"{self._count}.new"
        order.write_text(json.dumps({"fault": fault, "rank": rank, "at": at, "marks": marks, "recurs": recurs}))
        return order.rename(order.with_suffix(".order"))

    @staticmethod
    def struck_at(order: Path) -> float:
        """Waits for the fault, and returns its time."""
        receipt = order.with_suffix(".time")
        return float(wait_for(lambda: receipt.exists() and receipt.read_text(), "the fault to strike", every_s=0.002))
