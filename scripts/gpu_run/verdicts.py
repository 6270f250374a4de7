"""What a step's ending means."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

PASSED, FAILED, SKIPPED = "PASSED", "FAILED", "SKIPPED"

_NO_TEST_CHOSEN = 5


class Verdict(NamedTuple):
    word: str
    detail: str = ""
    is_empty: bool = False
    """Whether pytest's arguments chose no test."""


def judge_command(exit_code: int) -> Verdict:
    if exit_code == 0:
        return Verdict(PASSED)
    return Verdict(FAILED, f"exit code {exit_code}" if exit_code > 0 else f"killed by signal {-exit_code}")


def judge_tests(exit_code: int, records: Sequence[Mapping[str, str]]) -> Verdict:
    """pytest exits with 0 when it skips every test, so a pass needs a test that passed."""
    # A test's last record counts, since its teardown can fail after it has passed.
    last = list({record["test"]: record for record in records}.values())
    counts = Counter(record["outcome"] for record in last)
    details = [f"{counts[outcome]} {outcome}" for outcome in ("failed", "passed", "skipped") if counts[outcome]]
    details += [f"it ended in {record['test']}" for record in last if record["outcome"] == "started"]
    notes = dict.fromkeys(record["text"] for record in last if record["outcome"] != "failed" and record["text"])
    detail = "; ".join(filter(None, [", ".join(details), *notes]))
    if counts["failed"] or counts["started"] or exit_code not in (0, _NO_TEST_CHOSEN):
        return Verdict(FAILED, detail or judge_command(exit_code).detail)
    if not last:
        return Verdict(SKIPPED, "no test was chosen", is_empty=True)
    return Verdict(PASSED if counts["passed"] else SKIPPED, detail)


def overall(verdicts: Sequence[Verdict]) -> str:
    words = {verdict.word for verdict in verdicts}
    return FAILED if FAILED in words else PASSED if PASSED in words else SKIPPED
