"""Flags that are declared once, as dataclass fields, for the command line and the environment."""

import argparse
import dataclasses
import math
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from phalanx.errors import ConfigError
from phalanx.host.encodings import decode_text

T = TypeVar("T")

BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kKmMgGtT])(i?B)?")


def flag(
    default: T,
    help: str,
    *,
    choices: Collection[str] = (),
    minimum: float = 0,
    maximum: float = math.inf,
    short: str = "",
    secret: bool = False,
    fallback: str = "",
    split: Callable[[str], list[str]] = str.split,
) -> T:
    """A field `a_b` or `a_b_s` (seconds) is the flag --a-b and the variable PHALANX_A_B.

    A secret can also be read from --a-b-file or PHALANX_A_B_FILE. `fallback` is another program's variable for
    one value, which counts if none of ours is set. `split` makes a list of the text of a file or a variable.
    """
    metadata = {"help": help, "choices": choices, "minimum": minimum, "maximum": maximum, "short": short}
    metadata |= {"secret": secret, "fallback": fallback, "split": split}
    return dataclasses.field(default=default, metadata=metadata, repr=not secret)


def flag_name(field: dataclasses.Field[Any]) -> str:
    return "--" + field.name.removesuffix("_s").replace("_", "-")


def variable_name(field: dataclasses.Field[Any]) -> str:
    return "PHALANX_" + field.name.removesuffix("_s").upper()


def all_fields(config: Any) -> list[dataclasses.Field[Any]]:
    """A field that is itself a dataclass stands for its own fields."""
    fields = dataclasses.fields(config)
    return [
        own for each in fields for own in (all_fields(each.type) if dataclasses.is_dataclass(each.type) else [each])
    ]


def flag_fields(config: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in all_fields(config) if field.metadata]


def without_secrets(config: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    secrets = {field.name for field in flag_fields(config) if field.metadata["secret"]}
    return {name: value for name, value in values.items() if name not in secrets}


def check_flags(config: Any) -> None:
    for field in flag_fields(config):
        value, rules = getattr(config, field.name), field.metadata
        if rules["choices"] and value is not None and value not in rules["choices"]:
            raise ConfigError(f"{flag_name(field)} is {value!r}; choose from {', '.join(rules['choices'])}.")
        if rules["secret"] and value is not None:
            for text in value if isinstance(value, tuple) else [value]:
                _check_secret(flag_name(field), text)
        if isinstance(value, int | float) and not (rules["minimum"] <= value <= rules["maximum"] and value < math.inf):
            upper = f"to {rules['maximum']}" if rules["maximum"] < math.inf else "or more"
            raise ConfigError(f"{flag_name(field)} is {value}; it must be {rules['minimum']} {upper}.")


def read_count(text: str) -> int:
    """As vLLM reads one: 32k is 32,000 and 32K is 32,768. auto is -1, which only some flags take."""
    if not (found := _SIZE.fullmatch(text.strip())):
        return -1 if text.strip().lower() == "auto" else int(text)
    number, letter, suffix = found.groups()
    is_binary = suffix == "iB" or (letter.isupper() and not suffix)
    return int(Decimal(number) * (1024 if is_binary else 1000) ** (1 + "kmgt".index(letter.lower())))


def with_dashes(words: Sequence[str] | None, parser: argparse.ArgumentParser) -> list[str]:
    """Underscores in the names of the parser's flags become dashes."""
    parts = [word.partition("=") for word in (sys.argv[1:] if words is None else words)]
    known = parser._option_string_actions
    return [
        (name if name in known or (new := name.replace("_", "-")) not in known else new) + "".join(rest)
        for name, *rest in parts
    ]


def add_flags(parser: argparse.ArgumentParser, config: type) -> None:
    for field in flag_fields(config):
        add_flag(parser, field)
        if field.metadata["secret"]:
            parser.add_argument(f"{flag_name(field)}-file", metavar="FILE", help="the same, from a file")


def add_flag(parser: argparse.ArgumentParser, field: dataclasses.Field[Any]) -> None:
    rules, kind = field.metadata, kind_of(field)
    parser.register("type", int, read_count)
    options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    if kind is tuple:
        options = {"nargs": "+", "action": "extend", "metavar": "TEXT"}
    elif kind is not bool:
        metavar = "SECONDS" if field.name.endswith("_s") else {int: "N", float: "X"}.get(kind, "TEXT")
        options = {"type": kind, "metavar": "|".join(rules["choices"]) or metavar}
    default = "" if field.default in (None, "", ()) else f" (default: {field.default})"
    names = [flag_name(field), *filter(None, [rules["short"]])]
    parser.add_argument(*names, dest=field.name, default=None, help=rules["help"] + default, **options)


def read_flags(config: type, arguments: argparse.Namespace, environ: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """The values of the command's flags that were given; the command line wins over the environment."""
    values = {}
    for field in flag_fields(config):
        kind = kind_of(field)
        text = _secret_from_file(field, arguments, environ) or environ.get(variable_name(field), "").strip()
        if (value := getattr(arguments, field.name)) is not None:
            values[field.name] = tuple(value) if kind is tuple else value
        # Kubernetes sets PHALANX_PORT to tcp://... beside a Service that is called phalanx.
        elif text and not (kind is int and text.startswith("tcp://")):
            try:
                split = field.metadata["split"]
                value = BOOLEANS[text.lower()] if kind is bool else split(text) if kind is tuple else text
                values[field.name] = read_count(text) if kind is int else kind(value)
            except (KeyError, ValueError):
                wanted = {bool: "true or false", int: "a whole number"}.get(kind, "a number")
                raise ConfigError(f"{variable_name(field)} is {text!r}; it must be {wanted}.") from None
            # Nothing but comments must not mean that no secret is needed.
            if value == []:
                raise ConfigError(f"{flag_name(field)}-file or {variable_name(field)} has only comments.")
        elif (name := field.metadata["fallback"]) and (text := environ.get(name, "")):
            if field.metadata["secret"]:
                _check_secret(name, text.strip())
            values[field.name] = (text.strip(),) if kind is tuple else kind(text.strip())
    return values


def _check_secret(source: str, text: str) -> None:
    if not re.fullmatch("[!-~]+", text):
        raise ConfigError(f"{source} must be printable ASCII, with no spaces, and not empty.")


def secret_file(name: str, arguments: argparse.Namespace, environ: Mapping[str, str] = os.environ) -> str | None:
    """The file that is given for a secret field, if any."""
    path: str | None = getattr(arguments, f"{name}_file")
    return (environ.get(f"PHALANX_{name.upper()}_FILE") or None) if path is None else path


def _secret_from_file(field: dataclasses.Field[Any], arguments: argparse.Namespace, environ: Mapping[str, str]) -> str:
    if not field.metadata["secret"] or (path := secret_file(field.name, arguments, environ)) is None:
        return ""
    try:
        # An empty file must not mean that no secret is needed.
        if not (text := decode_text(Path(path).read_bytes()).strip()):
            raise ConfigError(f"{flag_name(field)}-file {path} is empty.")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "it is not text")
        raise ConfigError(f"Cannot read {flag_name(field)}-file {path}: {reason}.") from None
    return text


def kind_of(field: dataclasses.Field[Any]) -> Any:
    if isinstance(field.type, types.UnionType):
        return typing.get_args(field.type)[0]
    return typing.get_origin(field.type) or field.type
