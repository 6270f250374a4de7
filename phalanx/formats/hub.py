"""Files of a model, from a folder or the Hugging Face hub."""

import io
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from phalanx.errors import ConfigError, first_line
from phalanx.host.logs import log

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_LFS_POINTER = b"version https://git-lfs"
_PATIENCE_S = 2
"""For a hub that is only asked whether a cached model has changed."""

Progress = Callable[[int, int], None]
"""Told how much is done, and of how much."""


def choose_source(model: str, revision: str | None, *names: str) -> str:
    """What to give `fetch`: `model`, or its cached folder if that has one of `names` and the hub will not serve it.

    The hub is asked once. Otherwise each optional file that a model lacks would be tried for, with retries.
    """
    if _is_path(model):
        return model
    import huggingface_hub
    from huggingface_hub import errors

    try:
        found = [huggingface_hub.try_to_load_from_cache(model, name, revision=revision) for name in names]
    except errors.HFValidationError:
        return model
    if not (cached := next((Path(path) for path in found if isinstance(path, str)), None)):
        return model
    try:
        url = huggingface_hub.hf_hub_url(model, cached.name, revision=revision)
        huggingface_hub.get_hf_file_metadata(url, timeout=_PATIENCE_S)
    except errors.OfflineModeIsEnabled:
        pass
    except Exception as error:
        log.warning(f"Using only the cached files of {model!r}: {_explain(error, revision)}", folder=str(cached.parent))
    else:
        return model
    return str(cached.parent)


def cache_folder(model: str, commit: str) -> Path:
    """Where this machine keeps what it has downloaded of a commit. It may not exist."""
    from huggingface_hub import constants, file_download

    repository = file_download.repo_folder_name(repo_id=model, repo_type="model")
    return Path(constants.HF_HUB_CACHE, repository, "snapshots", commit)


def cached_in(cache: str, model: str | None, revision: str | None) -> str | None:
    """The folder of a hub model's tokenizer in another cache than the usual one."""
    if not model or _is_path(model):
        return None
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(model, "tokenizer_config.json", os.path.expanduser(cache), revision)
    return os.path.dirname(found) if isinstance(found, str) else None


def fetch(model: str, revision: str | None, name: str, progress: Progress = lambda done, total: None) -> Path | None:
    """The local path of one of the model's files, downloaded if need be. None if the model has no such file."""
    if os.path.isdir(model):
        path = Path(model, name).absolute()
        return _refuse_pointer(path) if path.is_file() else None
    if _is_path(model):
        raise ConfigError(f"The model {model!r} is not a folder; give the one that holds config.json, or a hub name.")

    # These take a quarter of a second to import, which a reload from a folder should not pay.
    import huggingface_hub
    from huggingface_hub import errors
    from tqdm import tqdm

    class ProgressBar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **{**options, "disable": False, "file": io.StringIO()})

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            progress(int(self.n), int(self.total or 0))

    # tqdm's own lock is a named semaphore, which a killed process would leave behind.
    ProgressBar.set_lock(threading.RLock())
    try:
        path = Path(huggingface_hub.hf_hub_download(model, name, revision=revision, tqdm_class=ProgressBar))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        cause = error.__cause__ or error
        # A mirror may answer with a bare 404. Offline, the cache is all of the model that there is.
        not_found = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404
        remembered = huggingface_hub.try_to_load_from_cache(model, name, revision=revision) is not None
        if name != CONFIG and (not_found or remembered or isinstance(cause, errors.OfflineModeIsEnabled)):
            return None
        # An adapter's repository has no config.json.
        if not_found and fetch(model, revision, ADAPTER_CONFIG):
            return None
        reason = f"it is not a folder, {name} is not cached, and {_explain(cause, revision)}"
    except Exception as error:
        reason = _explain(error, revision)
    else:
        return _refuse_pointer(path)
    raise ConfigError(f"Cannot get the model {model!r}: {reason}.")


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


def _is_path(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or os.path.exists(model)


def _explain(error: BaseException, revision: str | None) -> str:
    from huggingface_hub import errors

    match error:
        case errors.GatedRepoError():
            return "it is gated; accept its terms on the hub and set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"it has no revision {revision!r}"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return "it is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE forbids a download"
        case errors.HfHubHTTPError():
            status, said = error.response.status_code, f" ({error.server_message})" if error.server_message else ""
            advice = {
                401: "HF_TOKEN is likely missing, wrong or expired",
                403: "either HF_TOKEN may not read this model, or a proxy or mirror (HF_ENDPOINT) blocks it",
                404: "check the name, and HF_ENDPOINT if it is set",
            }
            return f"the hub answers {status}{said}; {advice.get(status, 'try again later')}"
    return f"the transfer from the hub failed ({first_line(error).rstrip('.')})"


def _refuse_pointer(path: Path) -> Path:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if start == _LFS_POINTER:
        raise ConfigError(f"{path} is a Git LFS pointer, and not the file itself; run `git lfs pull` there.")
    return path
