"""How `LLM` and its companions turn down an argument."""

import contextlib
import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from phalanx.errors import ConfigError, InvalidRequestError

ANY: Collection[Any] = ()


class BadSettingError(ConfigError, ValueError):
    """Also a ValueError, which is what code written for vLLM catches."""


class BadArgumentError(InvalidRequestError, ValueError):
    """Likewise."""


def refuse_others(
    given: Mapping[str, Any],
    harmless: Mapping[str, Collection[Any]],
    known: Collection[str] = (),
    error: type[Exception] = BadArgumentError,
) -> None:
    """`harmless` holds the values, besides None, with which each of vLLM's arguments changes no output."""
    for name, value in given.items():
        if name not in harmless:
            hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, known, 1, 0.8))
            raise error(f"Phalanx has no argument {name}{hint or '.'}")
        if value is not None and harmless[name] is not ANY and value not in harmless[name]:
            raise error(f"Phalanx does not support {name}={value!r:.80}; leave it out.")


@contextlib.contextmanager
def as_bad_argument(prompt_index: int | None = None) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise BadArgumentError(str(error) if prompt_index is None else f"Prompt {prompt_index}: {error}") from None
