"""However its caller starts and ends, an LLM works, prints nothing and leaves nothing."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from phalanx.bench.deployment import wait_for


@pytest.fixture(autouse=True)
def _crash_reports(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


@contextlib.contextmanager
def python(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *arguments], text=True, start_new_session=True, **pipes) as caller:
        try:
            yield caller
        finally:
            caller.kill()


def running(processes):
    def is_running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_running, processes))


@pytest.mark.slow
def test_a_script(tiny):
    # Python 3.12 warns of any fork in a process with threads.
    with python("-Wignore:This process:DeprecationWarning", Path(__file__).with_name("caller.py"), tiny) as caller:
        assert caller.communicate(timeout=280) == ("done\n", "")


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "shards"), [("exit", 1), ("ctrl-c", 1), ("kill", 2)])
def test_the_callers_end(tiny, ending, shards):
    code = f"""
import io, sys
from phalanx import LLM, SamplingParams
llm = LLM({str(tiny)!r}, tensor_parallel_size={shards}, device="cpu")
sys.stderr = io.StringIO()
print(len(llm.generate("Hi", SamplingParams(ignore_eos=True))[0].outputs[0].token_ids), flush=True)
sys.stderr = sys.__stderr__
if sys.stdin.readline() != "exit\\n":
    print("busy", flush=True)
    llm.generate(["Hi"] * 8, SamplingParams(max_tokens=None, ignore_eos=True), use_tqdm=False)
"""
    with python("-c", code) as caller:
        assert caller.stdout.readline() == "16\n"
        process = psutil.Process(caller.pid)
        children = process.children(recursive=True)
        assert len(children) == 1 + 2 * shards
        assert not [m.path for m in process.memory_maps() if m.path.startswith("/dev/shm")]
        print(ending, file=caller.stdin, flush=True)
        if ending != "exit":
            assert caller.stdout.readline() == "busy\n"
            spent = children[0].cpu_times().user
            wait_for(lambda: children[0].cpu_times().user > spent + 0.1, "the generation")
            os.killpg(caller.pid, signal.SIGKILL if ending == "kill" else signal.SIGINT)
        out, err = caller.communicate(timeout=60)
    if ending == "kill":
        wait_for(lambda: not running(children), "the end of its processes")
    assert not running(children)
    if ending == "ctrl-c":
        # Python's own report of an uncaught exception.
        assert err.count("Traceback") == 1 and err.startswith("Traceback") and err.endswith("KeyboardInterrupt\n")
    else:
        assert (out, err) == ("", "")


@pytest.mark.parametrize("started", [1, 5])
def test_ctrl_c_during_the_start(tiny, started):
    code = f"""
import psutil
from phalanx import LLM
try:
    LLM({str(tiny)!r}, tensor_parallel_size=2, device="cpu")
except KeyboardInterrupt:
    print(psutil.Process().children())
"""
    with python("-c", code) as caller:
        process = psutil.Process(caller.pid)
        wait_for(lambda: len(process.children(recursive=True)) >= started, "the start")
        children = process.children(recursive=True)
        os.killpg(caller.pid, signal.SIGINT)
        assert caller.communicate(timeout=60) == ("[]\n", "")
    assert not running(children)


def test_a_jupyter_kernel(tiny, tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    kernel, notebook = start_new_kernel(startup_timeout=120)

    def run(cell, on_print=lambda: None):
        printed = []

        def hook(message):
            if message["msg_type"] == "stream":
                printed.append(message["content"]["text"])
                on_print()

        reply = notebook.execute_interactive(cell, output_hook=hook, timeout=200, stop_on_error=False)
        return reply["content"].get("ename"), "".join(printed)

    try:
        start = f"from phalanx import *; llm = LLM({str(tiny)!r}, tensor_parallel_size=2, device='cpu')"
        assert run(start) == (None, "")
        children = psutil.Process(kernel.provisioner.pid).children(recursive=True)
        assert len(children) == 5
        cell = "print(llm.generate('Hi', SamplingParams(seed=1), use_tqdm=False)[0].outputs[0].token_ids)"
        error, tokens = run(cell)
        assert error is None and tokens.startswith("[")
        interrupts = iter([kernel.interrupt_kernel])
        endless = "llm.generate(['Hi'] * 8, SamplingParams(max_tokens=None, ignore_eos=True))"
        assert run(endless, lambda: next(interrupts, list)())[0] == "KeyboardInterrupt"
        assert run(cell) == (None, tokens)
    finally:
        notebook.stop_channels()
        kernel.shutdown_kernel()
    wait_for(lambda: not running(children), "the end of its processes")
