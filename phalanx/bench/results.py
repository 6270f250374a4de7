"""The file that --output-json writes."""

import json
import os
import platform
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from phalanx import __version__
from phalanx.errors import ConfigError

FORMAT_VERSION = 1


def percentiles(values: Sequence[float]) -> dict[str, float]:
    """Empty if there are no values."""
    if not values:
        return {}
    return {"mean": float(np.mean(values)), **{f"p{p}": float(np.percentile(values, p)) for p in (10, 50, 90, 99)}}


def check_writable(path: str | None) -> None:
    """Before the run, so that its results are not lost."""
    if path and (os.path.isdir(path) or not os.access(path if os.path.exists(path) else Path(path).parent, os.W_OK)):
        raise ConfigError(f"Cannot write {path}; --output-json needs a file in a folder that exists.")


def write_results(path: str | None, benchmark: str, settings: Mapping[str, Any], results: Any) -> None:
    if path:
        content = {
            "format_version": FORMAT_VERSION,
            "benchmark": benchmark,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "version": __version__,
            "machine": {"architecture": platform.machine(), "cores": len(os.sched_getaffinity(0))},
            "settings": settings,
            "results": results,
        }
        Path(path).write_text(json.dumps(content, indent=2) + "\n")
