"""Finds the files that hold a checkpoint's weights, and downloads no others."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from phalanx.errors import ConfigError
from phalanx.formats import hub

_USUAL_NAMES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
_SUFFIXES = {"safetensors": (".safetensors",), "pt": (".bin", ".pt")}
_INDEX = ".index.json"
_NOT_A_WHOLE_MODEL = re.compile(
    r"-\d+-of-\d+\.|^(\.|adapter|training_args|optimizer|scheduler|scaler|openvino|consolidated)"
)
"""The last is Mistral's and Meta's own format, whose tensors have other names and another order of rows."""

_Fetch = Callable[[str], Path | None]
_Listing = Callable[[], list[str]]


class NotHereError(ConfigError):
    """This machine lacks the files, and no download was allowed."""


class _MissingError(Exception):
    """Says what the model has not."""


def find_weights(
    model: str, revision: str, folder: str, load_format: str, progress: hub.Progress | None, named: object = None
) -> list[Path]:
    """The checkpoint's files: from `folder` or this machine's cache if either has them all, and else from the hub.

    Without `progress`, nothing is downloaded. `named` is the config's `transformers_weights`, a file or an index.
    """
    formats = [load_format] if load_format in _SUFFIXES else list(_SUFFIXES)
    if named and (not isinstance(named, str) or _is_outside(named)):
        raise ConfigError(f"The config's transformers_weights is {named!r}, and must be a file in the model's folder.")

    def search(source: str, guesses: bool) -> list[Path]:
        def fetch(name: str) -> Path | None:
            return hub.fetch(source, revision or None, name, progress or (lambda done, total: None))

        def listing() -> list[str]:
            return hub.list_files(source, revision or None)

        first = fetch(str(named)) if named else None
        if named and not first:
            raise _MissingError(f"no {named}, which its config names in transformers_weights")
        return _with_parts(first or _first_file(fetch, listing if guesses else list, formats), fetch, listing)

    def copies() -> Iterator[Path]:
        if folder != model:
            yield Path(folder)
        # `folder` is in the scheduler's cache, which another machine may keep elsewhere.
        if revision:
            yield hub.cache_folder(model, revision)

    def search_copies(guesses: bool) -> list[Path] | None:
        for copy in filter(Path.is_dir, copies()):
            with contextlib.suppress(_MissingError):
                return search(str(copy), guesses)
        return None

    # A cache may hold only some of a repository, so while the hub answers, no unusual file in it is trusted.
    if found := search_copies(guesses=not revision):
        return found
    guess = search_copies(guesses=True) if revision else None
    if guess and (not progress or hub.choose_source(model, revision, guess[0].name) != model):
        return guess
    if revision and not progress:
        raise NotHereError(f"This machine has not downloaded {model!r}.")
    try:
        return search(os.path.realpath(model) if os.path.isdir(model) else model, guesses=True)
    except _MissingError as missing:
        if guess:
            return guess
        raise ConfigError(f"The model {model!r} has {missing}.") from None


def find_module(model: str, revision: str, root: Path, module: str, progress: hub.Progress | None) -> Path:
    """The weights of a sentence-transformers module, such as `2_Dense`. `root` has the model's own."""
    names = [f"{module}/{name}" for name in _USUAL_NAMES.values()]
    if found := next(filter(None, (hub.fetch(str(root), None, name) for name in names)), None):
        return found
    if revision and not progress:
        raise NotHereError(f"This machine has not downloaded all of {model!r}.")
    for name in names:
        if revision and progress and (found := hub.fetch(model, revision, name, progress)):
            return found
    raise ConfigError(f"The model {model!r} has no {names[0]}, which its modules.json calls for.")


def _first_file(fetch: _Fetch, listing: _Listing, formats: list[str]) -> Path:
    """The weights, or the index of their parts."""
    usual = [_USUAL_NAMES[kind] for kind in formats]
    if path := next(filter(None, (fetch(name + ending) for name in usual for ending in ("", _INDEX))), None):
        return path
    # Quantisers name the file for their settings, as in gptq_model-4bit-128g.safetensors.
    if (name := _only_candidate(names := listing(), formats)) and (path := fetch(name)):
        return path
    hint = "" if len(formats) > 1 else f", as --load-format {formats[0]} needs"
    if own := next((name for name in names if name.startswith("consolidated")), None):
        hint += f"; {own} is in its maker's own format, and Phalanx reads transformers'"
    raise _MissingError(f"no {' or '.join(usual)}, and no index of its parts{hint}")


def _with_parts(path: Path, fetch: _Fetch, listing: _Listing) -> list[Path]:
    if not path.name.endswith(_INDEX):
        return [path]

    names, present = _read_index(path), listing()
    files = {}
    # Absent parts are looked for first, since the other parts are gigabytes.
    for name in sorted(names, key=lambda name: name in present):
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
    if outside := list(filter(_is_outside, names)):
        raise ConfigError(f"{path} lists {outside[0]}, which is outside the model's folder.")
    return names


def _is_outside(name: str) -> bool:
    return Path(name).is_absolute() or ".." in Path(name).parts
