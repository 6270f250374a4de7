"""What the commands that run a file share: reading the file, running its lines, and reporting progress."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from phalanx.errors import ConfigError
from phalanx.offline.files.prompt_file import Entry, read_entries
from phalanx.offline.files.results_file import Records, Results
from phalanx.offline.progress import progress_bar

RunLines = Callable[[list[int]], AbstractContextManager[Iterable[tuple[int, Any]]]]
"""Runs the entries that have these indexes, and gives each index with its outcome as it finishes."""


def _input_name(source: str) -> str:
    return "Standard input" if source == "-" else source


def read_input(source: str, target: str | None, form: str) -> list[Entry]:
    if _is_url(source):
        raise ConfigError(f"--input-file is a URL, {source}; download it, and name the file.")
    if target and _is_url(target):
        raise ConfigError(f"--output-file is a URL, {target}; name a file, and upload it afterwards.")
    try:
        data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {source}: {error.strerror}.") from None
    if target and "-" not in (source, target) and os.path.isfile(target) and os.path.samefile(source, target):
        raise ConfigError(f"{target} is the input too; name another --output-file.")
    return read_entries(data, _input_name(source), form)


def run_entries(
    command: str, source: str, entries: list[Entry], records: Records, results: Results, run: RunLines
) -> int:
    """Runs each entry that has no result yet, and returns the exit code. Failures are reported in the input's order."""
    left = [index for index in range(len(entries)) if index not in results.kept]
    if results.is_resumed:
        plan = f"running the other {len(left):,}" if left else "nothing is left to run"
        kept = f"keeping {len(results.kept):,} of {len(entries):,} results in {results.output.name}"
        print(f"phalanx {command}: {kept}; {plan}.", file=sys.stderr)
    shown = sys.stderr.isatty() and not results.output.isatty()
    complaints: dict[int, str] = {}
    told, has_failed = 0, False
    with (
        run(left) as outcomes,
        progress_bar(shown, len(entries), "Processed prompts", initial=len(results.kept)) as bar,
    ):
        for index, outcome in outcomes:
            results.add(index, record := records.record(index, outcome))
            has_failed |= record.get("error") is not None
            complaints[index] = records.complaint(record)
            for earlier in range(told, results.ready):
                if message := complaints.pop(earlier, ""):
                    place = f"{_input_name(source)}, line {entries[earlier][0]}"
                    bar.write(f"phalanx {command}: {place}: {message}", file=sys.stderr)
            told = results.ready
            bar.update()
        results.finish()
    return int(has_failed)


def _is_url(name: str) -> bool:
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", name))
