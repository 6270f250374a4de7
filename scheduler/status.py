"""What /status says."""

from typing import Any

from phalanx import __version__
from phalanx.scheduler.driver import Driver


def describe(driver: Driver) -> dict[str, Any]:
    lifecycle, engine = driver.lifecycle, driver.engine
    fault, placement, pool = lifecycle.last_fault, lifecycle.placement, engine.batcher.pool
    return {
        "state": lifecycle.summary,
        "epoch": lifecycle.epoch.number,
        "model": driver.config.model,
        "version": __version__,
        "device": placement and placement.device,
        "dtype": placement and placement.dtype,
        "shards": [
            {"rank": rank, **member.describe(), "kernels": member.beat.worker.kernels or None}
            for rank, member in enumerate(lifecycle.roster.members)
        ],
        "standbys": [standby.describe() for standby in lifecycle.roster.standbys],
        "requests": {"running": len(engine.batcher.running), "waiting": len(engine.batcher.waiting)},
        "kv_blocks": {"used": pool.size - pool.free, "total": pool.size},
        "generated_tokens": engine.generated_tokens,
        "preemptions": engine.batcher.preemptions,
        "last_fault": fault and {"cause": fault.cause, "rank": fault.rank, "detail": fault.detail},
    }
