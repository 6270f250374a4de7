"""The progress bar."""

import threading
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

UseTqdm = bool | Callable[..., Any]


class _Bar(tqdm):  # type: ignore[type-arg]
    # tqdm's monitor thread would outlive the bar.
    monitor_interval = 0


# tqdm's own lock is a named semaphore, which a killed caller would leave behind.
_Bar.set_lock(threading.RLock())


def progress_bar(use_tqdm: UseTqdm, total: int, description: str, **options: Any) -> Any:
    if callable(use_tqdm):
        return use_tqdm(total=total, desc=description)
    return _Bar(total=total, desc=description, disable=not use_tqdm, dynamic_ncols=True, miniters=1, **options)
