"""phalanx generate"""

import argparse
import contextlib
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from phalanx.cli.printing import ReplyPrinter
from phalanx.cli.requests import RequestFlags, add_request_flags, read_options
from phalanx.client import Prompt
from phalanx.errors import InvalidRequestError
from phalanx.host.encodings import decode_text
from phalanx.host.flags import flag


@dataclass(frozen=True)
class GenerateFlags(RequestFlags):
    chat: bool = flag(False, "send the prompt as a user's turn, through the chat template")
    max_tokens: int = flag(256, "the most tokens to generate")
    temperature: float | None = flag(None, "0 always takes the likeliest token (default: 1)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "prompt", nargs="?", metavar="PROMPT", help="the text to complete, or - to read it from standard input"
    )
    source.add_argument(
        "-i", "--input-file", metavar="FILE", help="prompts, one a line, as text or JSON; - is standard input"
    )
    parser.add_argument(
        "-o", "--output-file", metavar="FILE", help="their results; those it has are kept (default: standard output)"
    )
    parser.add_argument("--input-format", choices=("auto", "text", "json"), default="auto", help="(default: auto)")
    parser.add_argument(
        "--image", action="append", metavar="FILE", help="a picture or its URL, for a user's turn; it can be repeated"
    )
    add_request_flags(parser, GenerateFlags)


def run(arguments: argparse.Namespace) -> int:
    connect, options = read_options(GenerateFlags, arguments)
    if arguments.input_file is not None:
        if arguments.image:
            raise InvalidRequestError("--image goes with one prompt; in a file, give each line's messages their own.")
        from phalanx.cli.batches.generate_file import run_file

        return run_file(arguments.input_file, arguments.input_format, arguments.output_file, connect, options)
    if arguments.output_file:
        raise InvalidRequestError("--output-file needs --input-file.")
    text = _read_standard_input() if arguments.prompt == "-" else arguments.prompt
    prompt: Prompt = [{"role": "user", "content": text}] if options.pop("chat") and text else text
    if arguments.image:
        images = [{"image": name if re.match("(data|https?|file):", name) else Path(name)} for name in arguments.image]
        prompt = [{"role": "user", "content": [*images, text]}]
    with connect() as client, contextlib.closing(ReplyPrinter()) as printer:
        for response in client.stream(prompt, **options):
            printer.add(response)
    return 0


def _read_standard_input() -> str:
    data = sys.stdin.buffer.read()
    try:
        return decode_text(data)
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"Standard input is not UTF-8 (at byte {error.start}); convert it.") from None
