"""phalanx chat"""

import argparse
import contextlib
import importlib
import io
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from phalanx.cli.printing import ReplyPrinter
from phalanx.cli.requests import RequestFlags, add_request_flags, read_options
from phalanx.client import Client
from phalanx.errors import ConfigError, InvalidRequestError, PhalanxError
from phalanx.host.encodings import encoding_of
from phalanx.host.flags import flag

_CLEAR = "/clear"
_START_ANEW = f"enter {_CLEAR} to start a new one"


@dataclass(frozen=True)
class ChatFlags(RequestFlags):
    system: str | None = flag(None, "the system prompt")
    max_tokens: int | None = flag(None, "the most tokens in a reply (default: the model's, or what fits)")
    temperature: float | None = flag(None, "0 always takes the likeliest token (default: the model's)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_request_flags(parser, ChatFlags)


def run(arguments: argparse.Namespace) -> int:
    connect, options = read_options(ChatFlags, arguments)
    opening = [{"role": "system", "content": system}] if (system := options.pop("system")) else []
    history, failed = opening, False
    with connect() as client:
        info = client.model_info(timeout_s=options["timeout_s"])
        if not info.has_chat_template:
            raise ConfigError(f"{info.model} has no chat template; serve it with --chat-template.")
        for line in _typed_lines(info.model) if sys.stdin.isatty() else _piped_lines():
            if line.strip() == _CLEAR:
                history = opening
            elif line.strip():
                asked = [*history, {"role": "user", "content": line}]
                try:
                    thought, text = _reply(client, asked, info.max_model_len, options)
                    if thought or text:
                        history = [*asked, {"role": "assistant", "content": text, "reasoning": thought}]
                except PhalanxError as error:
                    failed = True
                    _say(str(error))
    return int(failed and not sys.stdin.isatty())


def _reply(
    client: Client, messages: list[dict[str, str]], max_model_len: int, options: dict[str, Any]
) -> tuple[str, str]:
    """Its thought and its text, which are printed as they come. Ctrl-C ends it, and what was said so far stands."""
    parts, used, printer = [], 0, ReplyPrinter()
    try:
        if (count := len(client.tokenize(messages, timeout_s=options["timeout_s"]))) >= max_model_len:
            advice = f"shorten your message, or {_START_ANEW}"
            raise InvalidRequestError(
                f"The conversation would have {count:,} tokens and this model takes {max_model_len:,}; {advice}."
            )
        with contextlib.closing(client.stream(messages, model_defaults=True, **options)) as responses:
            for response in responses:
                parts.append(response)
                used = response.usage.prompt_tokens + response.usage.completion_tokens
                printer.add(response)
    except KeyboardInterrupt:
        pass
    finally:
        printer.close()
    if used >= max_model_len:
        _say(f"The conversation has filled the model's {max_model_len:,} tokens; {_START_ANEW}.")
    return "".join(part.reasoning for part in parts), "".join(part.text for part in parts)


def _typed_lines(model: str) -> Iterator[str]:
    # Importing it gives input() line editing.
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")
    _say(f"This is {model}. Ctrl-C ends a reply, {_CLEAR} forgets the conversation, and Ctrl-D exits.")
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


def _piped_lines() -> Iterator[str]:
    stream = io.BufferedReader(io.FileIO(sys.stdin.fileno(), closefd=False))
    encoding = encoding_of(stream.peek(2))
    try:
        with io.TextIOWrapper(stream, encoding) as lines:
            for line in lines:
                yield line.removesuffix("\n")
    except UnicodeDecodeError:
        raise InvalidRequestError("Standard input is not UTF-8; convert it.") from None


def _say(message: str) -> None:
    print(f"phalanx chat: {message}", file=sys.stderr)
