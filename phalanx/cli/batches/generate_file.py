"""phalanx generate --input-file"""

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

from phalanx.cli.batches.file_run import Finished, input_name, lines_to_run, read_input, write_results
from phalanx.client import Client
from phalanx.errors import InvalidRequestError, PhalanxError
from phalanx.offline.batch import call_all
from phalanx.offline.files.prompt_entry import IDS, make_request, own_fields
from phalanx.offline.files.prompt_results import START, PromptResults
from phalanx.offline.files.results_file import open_results
from phalanx.protos import inference_pb2 as pb

_WINDOW = 512


def run_file(source: str, form: str, target: str | None, connect: Callable[[], Client], options: dict[str, Any]) -> int:
    timeout_s, chat = options.pop("timeout_s"), options.pop("chat")
    entries = read_input(source, target, form)
    # So that a wrong address or key is one error, and not one for each line.
    with connect() as client:
        model = client.model_info(timeout_s=timeout_s).model
    records = PromptResults(entries, {**options, "chat": chat, "model": model})

    def request_of(index: int) -> pb.GenerateRequest:
        if isinstance(entry := entries[index][1], InvalidRequestError):
            raise entry
        return make_request(entry, options, chat)

    def result_of(index: int, outcome: pb.GenerateResponse | PhalanxError) -> Finished:
        has_failed = isinstance(outcome, PhalanxError)
        complaint = f"{input_name(source)}, line {entries[index][0]}: {outcome}" if has_failed else ""
        return index, records.record(index, outcome), complaint

    def run_lines(indexes: list[int]) -> Generator[Finished]:
        refused: deque[tuple[int, PhalanxError]] = deque()

        def requests() -> Iterator[tuple[int, pb.GenerateRequest]]:
            for index in indexes:
                try:
                    yield index, request_of(index)
                except InvalidRequestError as error:
                    refused.append((index, error))

        with contextlib.closing(call_all(connect, "Generate", requests(), _WINDOW, timeout_s)) as outcomes:
            for outcome in outcomes:
                while refused:
                    yield result_of(*refused.popleft())
                yield result_of(*outcome)
        yield from (result_of(*outcome) for outcome in refused)

    with open_results(target, START, records.identify) as results:
        records.check_older(connect, request_of)
        if unused := sorted({field for _, entry in entries for field in own_fields(entry)}.difference(IDS)):
            print(f"phalanx generate: copied to the results, and not used: {', '.join(unused):.300}", file=sys.stderr)
        with contextlib.closing(run_lines(lines_to_run("generate", results, len(entries)))) as finished:
            return write_results("generate", results, len(entries), finished)
