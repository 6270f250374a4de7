"""A pytest plugin that writes each result as it comes. pytest's own report comes last, so a hang would lose it."""

import json

import pytest


class Recorder:
    def __init__(self, path: str) -> None:
        self._path = path

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(nodeid, "started")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._write(report.nodeid, "failed", report.longreprtext)
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "it is expected to fail"
            self._write(report.nodeid, "skipped", reason.removeprefix("Skipped: "))
        elif report.when == "call":
            self._write(report.nodeid, "passed", str(dict(report.user_properties).get("note", "")))

    def _write(self, test: str, outcome: str, text: str = "") -> None:
        with open(self._path, "a") as file:
            print(json.dumps({"test": test, "outcome": outcome, "text": text}), file=file)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record-to", help="a file that gets a line of JSON for each result")


def pytest_configure(config: pytest.Config) -> None:
    # Under xdist, the controller hears of every result too.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config.getoption("--record-to")))
