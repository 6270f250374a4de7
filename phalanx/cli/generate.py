"""phalanx generate"""

import argparse
import sys
from dataclasses import asdict, dataclass

from phalanx.client import DEFAULT_ADDRESS, Client, Prompt
from phalanx.errors import InvalidRequestError
from phalanx.flags import add_flags, flag, read_flags


@dataclass(frozen=True)
class GenerateFlags:
    address: str = flag(DEFAULT_ADDRESS, "the server's gRPC HOST:PORT")
    chat: bool = flag(False, "send the prompt as a user's turn, through the chat template")
    timeout_s: float | None = flag(None, "give up after this long")
    max_tokens: int = flag(256, "the most tokens to generate")
    temperature: float | None = flag(None, "0 always takes the likeliest token (default: 1)")
    top_k: int | None = flag(None, "keep this many of the likeliest tokens")
    top_p: float | None = flag(None, "keep the likeliest tokens up to this probability")
    seed: int | None = flag(None, "makes the output repeatable")
    stop: str | None = flag(None, "end before this string")
    ignore_eos: bool = flag(False, "carry on past the model's end token")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="the text to complete, or - to read it from standard input")
    add_flags(parser, GenerateFlags)


def run(arguments: argparse.Namespace) -> int:
    options = asdict(GenerateFlags(**read_flags(GenerateFlags, arguments)))
    text = _read_standard_input() if arguments.prompt == "-" else arguments.prompt
    prompt: Prompt = [{"role": "user", "content": text}] if options.pop("chat") and text else text
    with Client(options.pop("address")) as client:
        printed = False
        try:
            for response in client.stream(prompt, **options):
                printed = True
                print(response.text, end="", flush=True)
        finally:
            if printed:
                print()
    return 0


def _read_standard_input() -> str:
    data = sys.stdin.buffer.read()
    try:
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"Standard input is not UTF-8 (at byte {error.start}); convert it.") from None
