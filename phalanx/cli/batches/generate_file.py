"""phalanx generate --input-file"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from phalanx.cli.batches.file_run import read_input, run_entries
from phalanx.client import Client
from phalanx.errors import InvalidRequestError
from phalanx.offline.batches.grpc_transport import GrpcTransport
from phalanx.offline.batches.run_loop import run_requests
from phalanx.offline.files.prompt_entry import IDS, make_request, own_fields
from phalanx.offline.files.prompt_results import START, PromptResults
from phalanx.offline.files.results_file import open_results
from phalanx.protos import inference_pb2 as pb

_WINDOW = 512


def run_file(source: str, form: str, target: str | None, connect: Callable[[], Client], options: dict[str, Any]) -> int:
    timeout_s, chat = options.pop("timeout_s"), options.pop("chat")
    entries = read_input(source, target, form)
    # Asking first makes a wrong address or key a single error, in place of an error for each line.
    with connect() as client:
        info, defaults = client.model_info(timeout_s=timeout_s), {**options, "model": client.model}
    records = PromptResults(entries, {**options, "chat": chat, "model": info.model})
    adapters = {adapter.name for adapter in info.adapters}

    def request_of(index: int) -> pb.GenerateRequest | InvalidRequestError:
        _, entry = entries[index]
        try:
            return entry if isinstance(entry, InvalidRequestError) else make_request(entry, defaults, chat, adapters)
        except InvalidRequestError as error:
            return error

    def run_lines(left: list[int]) -> contextlib.closing[Any]:
        requests = ((index, request_of(index)) for index in left)
        outcomes = run_requests(lambda: GrpcTransport(connect, "Generate", timeout_s), requests, _WINDOW)
        return contextlib.closing(outcomes)

    with open_results(target, START, records.identify) as results:
        records.check_older(connect, request_of)
        if unused := sorted({field for _, entry in entries for field in own_fields(entry)}.difference(IDS)):
            print(f"phalanx generate: copied to the results, and not used: {', '.join(unused):.300}", file=sys.stderr)
        return run_entries("generate", source, entries, records, results, run_lines)
