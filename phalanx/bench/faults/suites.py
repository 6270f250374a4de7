"""Runs the chosen suites and prints their tables."""

import dataclasses
import os
from collections.abc import Callable, Iterator

from phalanx.bench.deployment import Deployment
from phalanx.bench.faults import endurance, leaks, moments, network, pause, recover, resize, teardown
from phalanx.bench.faults.hostile import suite as hostile
from phalanx.bench.faults.setting import Bench, Row, Setting
from phalanx.bench.faults.silent import cost
from phalanx.bench.faults.silent import suite as silent
from phalanx.bench.fleet import suite as fleet
from phalanx.bench.results import write_results
from phalanx.errors import ConfigError
from phalanx.formats.hub import CONFIG, fetch
from phalanx.scheduler.config import Config

SUITES: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "teardown": teardown.table,
    "recover": recover.table,
    "moments": moments.table,
    "silent": silent.table,
    "pause": pause.table,
    "mirror": pause.cost,
    "checking": cost.table,
    "soak": endurance.soak,
    "resize": resize.table,
    "resize-soak": resize.soak,
    "fleet": fleet.table,
    "leaks": leaks.table,
    "calm": endurance.calm,
    "hostile": hostile.table,
}
_FOLDER_VARIABLE = "_PHALANX_MODEL_FOLDER"


def run(setting: Setting, model: str) -> int:
    """Returns 1 if anything went wrong."""
    names = setting.suites.split(",")
    _check_names("--suites", names, list(SUITES))
    if setting.only:
        known = {
            "teardown": teardown.FAULTS,
            "recover": recover.FAULTS,
            "moments": moments.FAULTS,
            "silent": silent.FAULTS,
            "pause": (*pause.CASES, pause.NEW_SCHEDULER),
            "resize": tuple(resize.CASES),
            "fleet": fleet.CASES,
            "leaks": leaks.FAULTS,
            "hostile": hostile.FAULTS,
        }
        _check_names("--only", setting.only.split(","), [fault for name in names for fault in known.get(name, ())])
    if setting.quantization:
        Config.of(model, quantization=setting.quantization)
        # Every server inherits the environment.
        os.environ["PHALANX_QUANTIZATION"] = setting.quantization
    if names == ["hostile"]:
        # It writes a model of its own, and stays on loopback.
        bench = Bench(setting, model, network=None)
    else:
        # Kept in the environment, since isolating starts this command again.
        folder = os.environ[_FOLDER_VARIABLE] = os.environ.get(_FOLDER_VARIABLE) or _download(model)
        bench = Bench(setting, folder, network.isolate())

    results: dict[str, list[Row]] = {}
    try:
        for name in names:
            print(f"\n{name}")
            results[name], header = [], list[str]()
            for row in SUITES[name](bench):
                if not row.keys() <= set(header):
                    header = list(row)
                    print(_line(header, header))
                print(_line(header, [_cell(row.get(column)) for column in header]), flush=True)
                results[name].append(row)
    finally:
        write_results(setting.output_json, "faults", {"model": model, **dataclasses.asdict(setting)}, results)
    wrong = sum(bool(row.get("problems")) for rows in results.values() for row in rows)
    print(f"\n{wrong} of {sum(map(len, results.values()))} rows have problems.")
    return 1 if wrong else 0


def _check_names(flag: str, names: list[str], known: list[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(
            f"{flag} has {unknown[0]!r}; choose from {', '.join(dict.fromkeys(known)) or 'nothing here'}."
        )


def _download(model: str) -> str:
    if os.path.isdir(model):
        return model
    with Deployment() as deployment:
        deployment.serve(model).wait_serving(timeout_s=float("inf"))
    config = fetch(model, None, CONFIG)
    assert config
    return str(config.parent)


def _cell(value: object) -> str:
    match value:
        case float():
            return f"{value:.3f}"
        case dict():
            return ", ".join(f"{count} {name}" for name, count in value.items())
        case list():
            return "; ".join(value) or "none"
    return "-" if value is None else str(value)


def _line(header: list[str], cells: list[str]) -> str:
    wide = {"fault": 17, "case": 28, "cause": 15, "while": 11, "scheduler": 30, "service": 30, "worker": 30}
    wide["result"] = 38
    return "  ".join(cell.ljust(wide.get(name, len(name))) for name, cell in zip(header, cells, strict=True)).rstrip()
