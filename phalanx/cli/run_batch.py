"""phalanx run-batch"""

import argparse
import contextlib
import signal
import sys
from collections.abc import Generator

from phalanx.cli import serve
from phalanx.cli.batches.batch_server import BatchFlags, choose_server
from phalanx.cli.batches.file_run import Finished, input_name, lines_to_run, read_input, write_results
from phalanx.host.descriptors import connections_per_port
from phalanx.host.flags import add_flags, check_flags, read_flags
from phalanx.offline.files.batch_file import START, BatchFile
from phalanx.offline.files.results_file import open_results
from phalanx.offline.http_batch import GONE, Failure, HttpResult, Target, send_all


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input-file", required=True, metavar="FILE", help="the batch; - is standard input")
    parser.add_argument(
        "-o", "--output-file", metavar="FILE", help="its results; those it has are kept (default: standard output)"
    )
    add_flags(parser, BatchFlags)
    serve.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    # So that a server of our own is stopped in good order.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    check_flags(flags := BatchFlags(**read_flags(BatchFlags, arguments)))
    entries = read_input(arguments.input_file, arguments.output_file, "json")
    server = choose_server(arguments, flags)
    batch = BatchFile(entries, server.model)

    def result_of(index: int, outcome: HttpResult | Failure) -> Finished:
        record = batch.record(index, outcome)
        if not (error := record["error"]) or error["code"] == GONE:
            return index, record, ""
        return index, record, f"{input_name(arguments.input_file)}, line {error['line']}: {error['message']}"

    def run_lines(target: Target | None, bad: list[int], good: list[int]) -> Generator[Finished]:
        yield from (result_of(index, Failure("invalid_request_error", batch.problems[index])) for index in bad)
        if not target:
            return
        window = connections_per_port(1, min(flags.max_inflight, len(good)))
        unsent: list[str] = []
        with contextlib.closing(send_all(target, ((index, batch.call(index)) for index in good), window)) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, Failure) and outcome.code == GONE:
                    unsent.append(outcome.message)
                yield result_of(index, outcome)
        if unsent:
            print(f"phalanx run-batch: {unsent[0]} Lines left for the next run: {len(unsent):,}.", file=sys.stderr)

    with open_results(arguments.output_file, START, batch.identify) as results:
        left = lines_to_run("run-batch", results, len(entries))
        good = [index for index in left if index not in batch.problems]
        with (
            server.serving() if good else contextlib.nullcontext() as target,
            contextlib.closing(run_lines(target, list(batch.problems), good)) as finished,
        ):
            return write_results("run-batch", results, len(entries), finished)
