"""Parses a command line that may have been written for vLLM. A first pass rewrites what argparse cannot read."""

import argparse
import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from phalanx.errors import ConfigError, first_line
from phalanx.host.flags import BOOLEANS
from phalanx.scheduler.vllm_flags import HARMLESS_VALUES, OTHER_NAMES, RULES

ALIASES = {
    **{f"--{theirs}".replace("_", "-"): f"--{ours}".replace("_", "-") for theirs, ours in OTHER_NAMES.items()},
    "-pp": "--pipeline-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-O": "--compilation-config",
    "-ac": "--attention-config",
    "-sc": "--speculative-config",
}
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:\.([^=]+))?(?:=(.*))?", re.DOTALL)


def parse(parser: argparse.ArgumentParser, words: Sequence[str], namespace: Any) -> tuple[Any, list[str]]:
    """`parse_known_args`, for a parser that has vLLM's hidden flags. The command line wins over a --config file."""
    actions, objects = parser._option_string_actions, dict[str, Any]()
    typed = _rewrite(words, actions, objects)
    taken = {actions.get(word.partition("=")[0]) for word in typed} - {None}
    paths = [word.removeprefix("--config=") for word in typed if word.startswith("--config=")]
    for name, value in {name: value for path in paths for name, value in _read_yaml(path).items()}.items():
        entry = _rewrite(_as_words(name, value), actions, objects)
        typed += entry if entry and actions.get(entry[0].partition("=")[0]) not in taken else []
    typed += [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]
    arguments, unknown = argparse.ArgumentParser.parse_known_args(parser, typed, namespace)
    if arguments.model and actions["--model"] not in taken:
        arguments.model_flag = None
    arguments.ignored_flags = _take_ignored(arguments)
    return arguments, unknown


def _rewrite(words: Sequence[str], actions: Mapping[str, argparse.Action], objects: dict[str, Any]) -> list[str]:
    """Resolves aliases, turns `--flag false` into `--no-flag`, and gathers each `--flag.key value` in `objects`.

    A dotted flag leaves an empty object in its place, so that a list of values before that flag still ends there.
    """
    rewritten, rest = [], deque(words)
    while rest:
        if not (found := _FLAG.fullmatch(word := re.sub(r"^-O(?=\d)", "-O=", rest.popleft()))):
            rewritten.append(word)
            continue
        given, key, value = found[1].replace("_", "-"), found[2], found[3]
        is_negated, flag = given.startswith("--no-"), re.sub("^--no-", "--", given)
        action = actions.get(flag := ALIASES.get(flag, flag))
        is_switch = isinstance(action, argparse.BooleanOptionalAction)
        if action and is_negated and not is_switch:
            raise ConfigError(f"There is no flag {given}: --{given[5:]} takes a value, so it cannot be turned off.")
        # A value is joined to its flag, because argparse would take a value such as `-{{ a }}` for another flag.
        if action and value is None and rest and not _FLAG.fullmatch(rest[0]):
            takes_next = action.nargs in (None, "?") or (action.nargs != 0 and rest[0].startswith("-"))
            value = rest.popleft() if takes_next or (is_switch and rest[0].lower() in BOOLEANS) else None
        if is_switch:
            if value and value.lower() not in BOOLEANS:
                raise ConfigError(f"{given} is {value!r:.80}; it must be true or false.")
            rewritten.append(flag if BOOLEANS[(value or "true").lower()] != is_negated else f"--no-{flag[2:]}")
        elif action and key:
            _set(objects.setdefault(flag, {}), key.split("."), value or "")
            rewritten.append(f"{flag}={{}}")
        else:
            rewritten.append(given if not action else flag if value is None else f"{flag}={value}")
    return rewritten


def _take_ignored(arguments: argparse.Namespace) -> tuple[str, ...]:
    """Unsets and returns the flags that have no effect. Raises one error that names every flag that is refused."""
    ignored, refusals = [], []
    for name, given in list(vars(arguments).items()):
        value = " ".join(given) if isinstance(given, list) else given
        flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        shown = flag if isinstance(value, bool) else f"{flag} {value}"
        if name in RULES and not RULES[name].allows(value):
            refusals.append(f"{shown:.80} is not supported: {RULES[name].advice}")
        elif name in RULES or value in HARMLESS_VALUES.get(name, ()):
            ignored.append(flag if name in RULES else shown)
            # A line that asks for a 16-bit cache must not get FP8 from the environment.
            setattr(arguments, name, "auto" if name == "kv_cache_dtype" else None)
    if refusals:
        raise ConfigError("; ".join(refusals) + ".")
    return tuple(ignored)


def _set(holder: dict[str, Any], keys: list[str], text: str) -> None:
    for key in keys[:-1]:
        holder[key] = holder[key] if isinstance(holder.get(key), dict) else {}
        holder = holder[key]
    try:
        holder[keys[-1]] = json.loads(text)
    except ValueError:
        holder[keys[-1]] = text


def _as_words(name: Any, value: Any) -> list[str]:
    """One entry of a --config file, as words of a command line."""
    if value in (None, []):
        return []
    flag, values = f"--{str(name).lstrip('-')}", value if isinstance(value, list) else [value]
    texts = [each if isinstance(each, str) else json.dumps(each, default=str) for each in values]
    return [flag, *texts] if isinstance(value, list) else [f"{flag}={texts[0]}"]


def _read_yaml(path: str) -> dict[Any, Any]:
    import yaml

    try:
        content = yaml.safe_load(Path(path).read_bytes())
    except yaml.MarkedYAMLError as error:
        line = f", on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"--config {path} is not YAML{line}: {error.problem}.") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read --config {path}: {getattr(error, 'strerror', first_line(error))}.") from None
    if not isinstance(content, dict | None):
        raise ConfigError(f"--config {path} must have a flag's name and its value on each line, as in `port: 8000`.")
    return content or {}
