"""phalanx run-batch"""

import argparse
import contextlib
import itertools
import signal
import sys
from collections.abc import Iterable, Iterator

from phalanx.cli import serve
from phalanx.cli.batches.batch_server import BatchFlags, choose_server
from phalanx.cli.batches.file_run import read_input, run_entries
from phalanx.host.descriptors import connections_per_port
from phalanx.host.flags import add_flags, check_flags, read_flags
from phalanx.offline.batches.http_transport import Failure, HttpResult, HttpTransport
from phalanx.offline.batches.run_loop import run_requests
from phalanx.offline.files.batch_file import START, BatchFile
from phalanx.offline.files.results_file import open_results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input-file", required=True, metavar="FILE", help="the batch; - is standard input")
    parser.add_argument(
        "-o", "--output-file", metavar="FILE", help="its results; those it has are kept (default: standard output)"
    )
    add_flags(parser, BatchFlags)
    serve.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    # Exiting by an exception stops a private server in good order.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    check_flags(flags := BatchFlags(**read_flags(BatchFlags, arguments)))
    entries = read_input(arguments.input_file, arguments.output_file, "json")
    server = choose_server(arguments, flags)
    batch = BatchFile(entries, server.model)

    @contextlib.contextmanager
    def run_lines(left: list[int]) -> Iterator[Iterable[tuple[int, HttpResult | Failure]]]:
        refused = [(index, Failure("invalid_request_error", problem)) for index, problem in batch.problems.items()]
        if not (good := [index for index in left if index not in batch.problems]):
            yield refused
            return
        with server.serving() as target:
            window = connections_per_port(1, min(flags.max_inflight, len(good)))
            calls = ((index, batch.call(index)) for index in good)
            with contextlib.closing(run_requests(lambda: HttpTransport(target), calls, window)) as outcomes:
                yield itertools.chain(refused, outcomes)

    with open_results(arguments.output_file, START, batch.identify) as results:
        code = run_entries("run-batch", arguments.input_file, entries, batch, results, run_lines)
    if unsent := batch.unsent:
        print(f"phalanx run-batch: {unsent[0]} Lines left for the next run: {len(unsent):,}.", file=sys.stderr)
    return code
