"""phalanx generate --input-file"""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.json_format import MessageToDict

from phalanx.client import Client
from phalanx.errors import ConfigError, InvalidRequestError, PhalanxError
from phalanx.offline.batch import call_all
from phalanx.offline.progress import progress_bar
from phalanx.offline.prompt_entry import IDS, make_request, own_fields
from phalanx.offline.prompt_file import read_entries
from phalanx.protos import inference_pb2 as pb

_WINDOW = 512


def run_file(source: str, form: str, target: str | None, connect: Callable[[], Client], options: dict[str, Any]) -> int:
    timeout_s, chat = options.pop("timeout_s"), options.pop("chat")
    name = "Standard input" if source == "-" else source
    entries = read_entries(_read(source), name, form)
    outcomes: dict[int, pb.GenerateResponse | PhalanxError] = {}

    def requests() -> Iterator[tuple[int, pb.GenerateRequest]]:
        for index, (_, entry) in enumerate(entries):
            try:
                if isinstance(entry, InvalidRequestError):
                    raise entry
                yield index, make_request(entry, options, chat)
            except InvalidRequestError as error:
                outcomes[index] = error

    # Before the output is emptied, and so that a wrong address or key is one error and not one for each line.
    with connect() as client:
        client.model_info(timeout_s=timeout_s)
    if unused := sorted({field for _, entry in entries for field in own_fields(entry)}.difference(IDS)):
        print(f"phalanx generate: copied to the results, and not used: {', '.join(unused):.300}", file=sys.stderr)

    written = failures = 0
    with (
        _output(source, target) as output,
        progress_bar(sys.stderr.isatty() and not output.isatty(), len(entries), "Processed prompts") as bar,
        contextlib.closing(call_all(connect, "Generate", requests(), _WINDOW, timeout_s)) as finished,
    ):
        while written < len(entries):
            if written not in outcomes:
                outcomes.update(filter(None, [next(finished, None)]))
                continue
            (line, entry), outcome = entries[written], outcomes.pop(written)
            if isinstance(outcome, PhalanxError):
                failures += 1
                bar.write(f"phalanx generate: {name}, line {line}: {outcome}", file=sys.stderr)
            record = json.dumps(_record(line, entry, outcome), ensure_ascii=False)
            output.write(f"{record}\n".encode(errors="backslashreplace"))
            output.flush()
            written += 1
            bar.update()
    return int(failures > 0)


def _read(source: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {source}: {error.strerror}.") from None


@contextlib.contextmanager
def _output(source: str, target: str | None) -> Iterator[BinaryIO]:
    try:
        if target is None or target == "-":
            yield sys.stdout.buffer
            return
        if os.path.isfile(target) and source != "-" and os.path.samefile(source, target):
            raise ConfigError(f"{target} is the input too; name another --output-file.")
        with open(target, "wb") as output:
            yield output
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ConfigError(f"Cannot write {target or 'the results'}: {error.strerror}.") from None


def _record(line: int, entry: Any, outcome: pb.GenerateResponse | PhalanxError) -> dict[str, Any]:
    own = own_fields(entry)
    record = {"line": line, **{name: own.pop(name) for name in IDS if name in own}, **({"extra": own} if own else {})}
    if isinstance(outcome, PhalanxError):
        return record | {"error": str(outcome)}
    first = {"text": "", **MessageToDict(outcome, preserving_proto_field_name=True)}
    for completion in (first, *first.get("others", ())):
        completion.setdefault("text", "")
        completion.pop("request_id", None)
        # It depends on what else the server has run, and results should repeat.
        completion["usage"].pop("cached_tokens", None)
    return record | first
