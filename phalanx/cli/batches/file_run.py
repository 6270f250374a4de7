"""What the commands that run a file have in common: reading it, and telling how the run goes."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from phalanx.errors import ConfigError
from phalanx.offline.files.prompt_file import Entry, read_entries
from phalanx.offline.files.results_file import Record, Results
from phalanx.offline.progress import progress_bar

Finished = tuple[int, Record, str]
"""An entry's index, its result, and what to say of it on standard error."""


def input_name(source: str) -> str:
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
    return read_entries(data, input_name(source), form)


def lines_to_run(command: str, results: Results, total: int) -> list[int]:
    """Says so if an earlier run has left something."""
    left = [index for index in range(total) if index not in results.kept]
    if results.is_resumed:
        plan = f"running the other {len(left):,}" if left else "nothing is left to run"
        kept = f"keeping {len(results.kept):,} of {total:,} results in {results.output.name}"
        print(f"phalanx {command}: {kept}; {plan}.", file=sys.stderr)
    return left


def write_results(command: str, results: Results, total: int, finished: Iterable[Finished]) -> int:
    """Returns the exit code. Failures are told in the input's order."""
    shown = sys.stderr.isatty() and not results.output.isatty()
    complaints: dict[int, str] = {}
    told, has_failed = 0, False
    with progress_bar(shown, total, "Processed prompts", initial=len(results.kept)) as bar:
        for index, record, complaint in finished:
            results.add(index, record)
            has_failed |= record.get("error") is not None
            complaints[index] = complaint
            for earlier in range(told, results.ready):
                if message := complaints.pop(earlier, ""):
                    bar.write(f"phalanx {command}: {message}", file=sys.stderr)
            told = results.ready
            bar.update()
    results.finish()
    return int(has_failed)


def _is_url(name: str) -> bool:
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", name))
