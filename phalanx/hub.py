"""Files of a model, from a folder or the Hugging Face hub."""

import io
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from phalanx.errors import ConfigError, first_line

CONFIG = "config.json"

Progress = Callable[[int, int], None]
"""Told how much is done, and of how much."""


def fetch(model: str, revision: str | None, name: str, progress: Progress = lambda done, total: None) -> Path | None:
    """The local path of one of the model's files, downloaded if need be. None if the model has no such file."""
    if os.path.isdir(model):
        path = Path(model, name).absolute()
        return path if path.is_file() else None
    if model.startswith(("/", ".", "~")) or os.path.exists(model):
        raise ConfigError(f"The model {model!r} is not a folder; give the one that holds config.json, or a hub name.")

    # These take a quarter of a second to import, which a reload from a folder should not pay.
    import huggingface_hub
    from huggingface_hub import errors
    from tqdm import tqdm

    class Reporter(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **{**options, "disable": False, "file": io.StringIO()})

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            progress(int(self.n), int(self.total or 0))

    # tqdm's own lock is a named semaphore, which a killed process would leave behind.
    Reporter.set_lock(threading.RLock())
    try:
        return Path(huggingface_hub.hf_hub_download(model, name, revision=revision, tqdm_class=Reporter))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        reason = "it is gated; accept its terms on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "it is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
    except errors.LocalEntryNotFoundError as error:
        cause = error.__cause__ or error
        # A mirror may answer with a bare 404. Offline, the cache is all of the model that there is.
        not_found = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404
        remembered = huggingface_hub.try_to_load_from_cache(model, name, revision=revision) is not None
        if name != CONFIG and (not_found or remembered or isinstance(cause, errors.OfflineModeIsEnabled)):
            return None
        reason = f"it is not a folder, {name} is not cached, and the hub says: {first_line(cause)}"
    except Exception as error:
        reason = first_line(error)
    raise ConfigError(f"Cannot get the model {model!r}: {reason.rstrip('.')}.")
