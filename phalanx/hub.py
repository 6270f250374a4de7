"""Files of a model, from a folder or the Hugging Face hub."""

import io
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from phalanx.errors import ConfigError, first_line

CONFIG = "config.json"
_LFS_POINTER = b"version https://git-lfs"

Progress = Callable[[int, int], None]
"""Told how much is done, and of how much."""


def fetch(model: str, revision: str | None, name: str, progress: Progress = lambda done, total: None) -> Path | None:
    """The local path of one of the model's files, downloaded if need be. None if the model has no such file."""
    if os.path.isdir(model):
        path = Path(model, name).absolute()
        return _refuse_pointer(path) if path.is_file() else None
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
        path = Path(huggingface_hub.hf_hub_download(model, name, revision=revision, tqdm_class=Reporter))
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
    else:
        return _refuse_pointer(path)
    raise ConfigError(f"Cannot get the model {model!r}: {reason.rstrip('.')}.")


def list_files(model: str, revision: str | None) -> list[str]:
    """The names of the model's files. Empty if they cannot be listed, as offline or on some mirrors."""
    try:
        if os.path.isdir(model):
            return sorted(path.name for path in Path(model).iterdir() if path.is_file())
        import huggingface_hub

        return sorted(huggingface_hub.list_repo_files(model, revision=revision))
    except Exception:
        return []


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read {path}: {error}.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object.")
    return content


def _refuse_pointer(path: Path) -> Path:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if start == _LFS_POINTER:
        raise ConfigError(f"{path} is a Git LFS pointer, and not the file itself; run `git lfs pull` there.")
    return path
