"""Finds the files that hold a checkpoint's weights, and downloads no others."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from phalanx.errors import ConfigError
from phalanx.formats import hub

_USUAL_NAMES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
_SUFFIXES = {"safetensors": (".safetensors",), "pt": (".bin", ".pt")}
_INDEX = ".index.json"
_NOT_A_WHOLE_MODEL = re.compile(r"-\d+-of-\d+\.|^(\.|adapter|training_args|optimizer|scheduler|scaler|openvino)")


class _MissingError(Exception):
    """Says what the model has not."""


def find_weights(model: str, revision: str, folder: str, load_format: str, progress: hub.Progress) -> list[Path]:
    """The checkpoint's files: from `folder` or this machine's cache if either has them all, and else from the hub."""
    formats = [load_format] if load_format in _SUFFIXES else list(_SUFFIXES)

    def search(source: str) -> list[Path]:
        commit = revision or None
        return _search(
            lambda name: hub.fetch(source, commit, name, progress), lambda: hub.list_files(source, commit), formats
        )

    def copies() -> Iterator[Path]:
        yield Path(folder)
        # `folder` is in the scheduler's cache, which another machine may keep elsewhere.
        if revision:
            yield hub.cache_folder(model, revision)

    for copy in copies() if folder != model else ():
        if copy.is_dir():
            with contextlib.suppress(_MissingError):
                return search(str(copy))
    try:
        return search(model)
    except _MissingError as missing:
        raise ConfigError(f"The model {model!r} has {missing}.") from None


def _search(fetch: Callable[[str], Path | None], listing: Callable[[], list[str]], formats: list[str]) -> list[Path]:
    usual = [_USUAL_NAMES[kind] for kind in formats]
    path = next(filter(None, (fetch(name + ending) for name in usual for ending in ("", _INDEX))), None)
    # Quantisers name the file for their settings, as in gptq_model-4bit-128g.safetensors.
    if not path and not ((name := _only_candidate(listing(), formats)) and (path := fetch(name))):
        hint = "" if len(formats) > 1 else f", as --load-format {formats[0]} needs"
        raise _MissingError(f"no {' or '.join(usual)}, and no index of its parts{hint}")
    if not path.name.endswith(_INDEX):
        return [path]

    names, present = _read_index(path), listing()
    # Looked for first, since the other parts are gigabytes.
    absent = [name for name in names if name not in present]
    files = {}
    for name in absent + [name for name in names if name not in absent]:
        if not (part := fetch(name)):
            raise _MissingError(f"no {name}, which {path.name} lists")
        files[name] = part
    return [files[name] for name in names]


def _only_candidate(names: list[str], formats: list[str]) -> str | None:
    for kind in formats:
        found = [
            name
            for name in names
            if "/" not in name
            and name.removesuffix(_INDEX).endswith(_SUFFIXES[kind])
            and not _NOT_A_WHOLE_MODEL.search(name)
        ]
        if len(found) > 1:
            raise _MissingError(f"several files of weights ({', '.join(found)}); name one {_USUAL_NAMES[kind]}")
        if found:
            return found[0]
    return None


def _read_index(path: Path) -> list[str]:
    files = hub.read_json(path).get("weight_map")
    if not (files and isinstance(files, dict) and all(isinstance(name, str) and name for name in files.values())):
        raise ConfigError(f"{path} is not an index of weights; download it again.")
    names = sorted(set(files.values()))
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise ConfigError(f"{path} lists {outside[0]}, which is outside the model's folder.")
    return names
