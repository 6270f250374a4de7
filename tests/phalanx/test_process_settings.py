"""What a process takes from its surroundings: signals, the limit on files, and vLLM's key. And its log."""

import argparse
import json
import subprocess
import sys

import pytest

from phalanx.errors import ConfigError
from phalanx.host.flags import add_flags, read_flags
from phalanx.scheduler.config import Config


def python(code, *prefix):
    done = subprocess.run([*prefix, sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    return done.stdout.strip(), done.stderr


def keys(*arguments, **environ):
    add_flags(parser := argparse.ArgumentParser(), Config)
    return read_flags(Config, parser.parse_args(arguments), environ).get("api_key")


def test_the_key_of_vllm_counts_unless_one_of_ours_is_set(tmp_path):
    (file := tmp_path / "keys").write_text("filed")
    assert keys(VLLM_API_KEY="theirs") == keys(VLLM_API_KEY="theirs", PHALANX_API_KEY="") == ("theirs",)
    assert (
        keys("--api-key", "ours", VLLM_API_KEY="theirs") == keys(PHALANX_API_KEY="ours", VLLM_API_KEY="x") == ("ours",)
    )
    assert keys(PHALANX_API_KEY_FILE=str(file), VLLM_API_KEY="theirs") == ("filed",)
    assert keys(VLLM_API_KEY="") is None
    for unusable in ("two words", " "):
        with pytest.raises(ConfigError, match="VLLM_API_KEY must be"):
            keys(VLLM_API_KEY=unusable)


@pytest.mark.parametrize(
    ("prefix", "signals", "stops"),
    [("", "HUP HUP", "1"), ("", "TERM HUP", "1"), ("", "HUP TERM", "2"), ("nohup", "HUP", "0"), ("nohup", "TERM", "1")],
)
def test_a_hangup_is_only_ever_a_first_signal_and_nohup_is_heeded(prefix, signals, stops):
    code = f"""
import asyncio, signal
from phalanx.host.processes import on_stop_signals
async def main():
    stops = []
    on_stop_signals(lambda: stops.append(1))
    for name in {signals.split()}:
        signal.raise_signal(signal.Signals["SIG" + name])
        await asyncio.sleep(0.05)
    print(len(stops))
asyncio.run(main())
"""
    assert python(code, "env", "--default-signal=HUP", *prefix.split())[0] == stops


def test_the_limit_on_files_is_raised_as_far_as_allowed():
    code = "from phalanx.host.descriptors import *; print(connections_per_port(2, 1000))"
    assert python(code, "prlimit", "--nofile=256:4096")[0] == "1000"
    assert python(code, "prlimit", "--nofile=256:1024")[0] == "448"
    assert "needs at least 256; raise `ulimit -n`" in python(code, "prlimit", "--nofile=200:200")[1]


def test_repeated_warnings_are_thinned_and_counted():
    code = """
import logging, time
from phalanx.host import logs
logs.configure("info")
def write(count):
    for number in range(count):
        logs.log.warning("ours")
        logging.getLogger("asyncio").error(f"theirs, on fd {number}")
        logs.log.error("of the group", epoch=number)
        logs.log.info("asked for")
write(100)
time.monotonic = lambda real=time.monotonic: real() + 60
write(1)
"""
    lines = [json.loads(line) for line in python(code)[1].splitlines()]
    dropped = {
        start: [line.get("repeats_dropped", 0) for line in lines if line["event"].startswith(start)]
        for start in ("ours", "theirs", "of the group", "asked for")
    }
    assert dropped["ours"] == dropped["theirs"] == 20 * [0] + [80]
    assert dropped["of the group"] == dropped["asked for"] == 101 * [0]
