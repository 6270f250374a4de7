"""Rewrites a command line that was written for vLLM, so that argparse sees only our own flags."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from phalanx.errors import ConfigError, first_line
from phalanx.host.flags import BOOLEANS, flag_fields, flag_name, kind_of
from phalanx.scheduler.config import Config
from phalanx.scheduler.vllm_flags import HARMLESS_VALUES, OTHER_NAMES, RULES

_SHORT = {
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-O": "--compilation-config",
    "-ac": "--attention-config",
    "-sc": "--speculative-config",
}
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:\.([^=]+))?(?:=(.*))?", re.DOTALL)
_KINDS = {flag_name(field)[2:].replace("-", "_"): kind_of(field) for field in flag_fields(Config)}

KNOWN_FLAGS = [f"--{name.replace('_', '-')}" for name in (*RULES, *OTHER_NAMES)]


def translate(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our words, and the flags that were accepted and have no effect. All that are refused are named in one error."""
    ours, ignored, refusals, objects = list[str](), list[str](), list[str](), dict[str, dict[str, Any]]()
    for flag, key, values in _split(_with_config_file(words)):
        name = flag.removeprefix("--").replace("-", "_")
        is_negated = name.startswith("no_") and name[3:] in {*RULES, *_KINDS, *OTHER_NAMES}
        name = name[3:] if is_negated else name
        name = OTHER_NAMES.get(name, name)
        if is_negated and _arity(name):
            raise ConfigError(f"There is no flag {flag}: --{flag[5:]} takes a value, so it cannot be turned off.")
        value: Any = " ".join(values)
        if _arity(name) == 0:
            if value and value.lower() not in BOOLEANS:
                raise ConfigError(f"{flag} is {value!r:.80}; it must be true or false.")
            value = BOOLEANS.get(value.lower(), True) != is_negated
        shown = " ".join([flag + f".{key}" * bool(key), *values])
        if rule := RULES.get(name):
            if rule.allows(value):
                ignored.append(flag)
            else:
                refusals.append(f"{shown:.80} is not supported: {rule.advice}")
        elif name not in _KINDS:
            ours += filter(None, [flag, *values])
        elif value in HARMLESS_VALUES.get(name, ()):
            ignored.append(shown)
        elif key:
            _set(objects.setdefault(name, {}), key.split("."), value)
        elif isinstance(value, bool):
            ours.append(f"--{'' if value else 'no-'}{name.replace('_', '-')}")
        else:
            own = f"--{name.replace('_', '-')}"
            ours += [f"{own}={value}"] if len(values) == 1 else [own, *values]
    if refusals:
        raise ConfigError("; ".join(refusals) + ".")
    return ours + [f"--{name.replace('_', '-')}={json.dumps(value)}" for name, value in objects.items()], ignored


def _split(words: Sequence[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Each flag, with any key after a dot and with its values. A word that is no flag's is a value with no flag."""
    rest = list(reversed(words))
    while rest:
        if not (found := _FLAG.fullmatch(word := re.sub(r"^-O(?=\d)", "-O=", rest.pop()))):
            yield "", "", [word]
            continue
        flag, key, joined = found.groups()
        flag, values = _SHORT.get(flag, flag.replace("_", "-")), [] if joined is None else [joined]
        name = flag[2:].replace("-", "_")
        most = {0: 1, 1: 1, 2: len(words)}[arity := _arity(OTHER_NAMES.get(name, name).removeprefix("no_"))]
        while joined is None and rest and len(values) < most and not _FLAG.fullmatch(rest[-1]):
            if not arity and rest[-1].lower() not in BOOLEANS:
                break
            values.append(rest.pop())
        yield flag, key or "", values


def _arity(name: str) -> int:
    return RULES[name].values if name in RULES else {bool: 0, tuple: 2}.get(_KINDS.get(name, str), 1)


def _set(holder: dict[str, Any], keys: list[str], text: str) -> None:
    for key in keys[:-1]:
        holder[key] = holder[key] if isinstance(holder.get(key), dict) else {}
        holder = holder[key]
    try:
        holder[keys[-1]] = json.loads(text)
    except ValueError:
        holder[keys[-1]] = text


def _with_config_file(words: Sequence[str]) -> list[str]:
    """The file's flags follow, less those that the command line has."""
    given = list(_split(words))
    paths = [value for flag, _, values in given if flag == "--config" for value in values]
    if not paths:
        return list(words)
    taken = {flag.replace("--no-", "--") for flag, key, _ in given if not key}
    taken |= {"--model"} if "" in taken else set()
    taken |= {flag_name(field) for field in flag_fields(Config) if field.metadata["short"] in taken - {""}}
    more = []
    for name, value in {name: value for path in paths for name, value in _read_yaml(path).items()}.items():
        flag = "--" + str(name).lstrip("-").replace("_", "-")
        if value not in (None, []) and flag.replace("--no-", "--") not in taken:
            texts = [each if isinstance(each, str) else json.dumps(each, default=str) for each in _listed(value)]
            more += [flag, *texts] if isinstance(value, list) else [f"{flag}={texts[0]}"]
    return [*words, *more]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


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
