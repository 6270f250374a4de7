"""A bundle's `run` and scripts/test-gpu, on made-up steps."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from phalanx.bench.deployment import wait_for
from tests.gpu import test_models

ROOT = Path(__file__).parents[2]

# It leaves a server in another session, writes that server's log where a Deployment would, and cannot be interrupted.
HANG = """
signal.signal(signal.SIGINT, signal.SIG_IGN)
server = subprocess.Popen(["sleep", "100"], start_new_session=True)
(folder := pathlib.Path(os.environ["TMPDIR"], "phalanx-bench-1")).mkdir()
(folder / "server.log").write_text(f"pids {os.getpid()} {server.pid}\\n")
time.sleep(100)
"""


def assert_hung_processes_are_gone(toy):
    (line,) = [line for line in toy.read("stage3-log.txt").splitlines() if "server.log] pids" in line]
    running = {process.pid for process in psutil.process_iter(["status"]) if process.info["status"] != "zombie"}
    assert not running & set(map(int, line.split()[-2:]))
    assert not list(toy.folder.glob("phalanx-*"))


def test_the_stages_share_a_folder_and_go_on_past_a_failure(toy):
    toy.environment |= {"HF_TOKEN": "first-secret", "NVIDIA_API_KEY": "second-secret", "NCCL_DEBUG": "WARN"}
    toy.add_first_stage("""
        if case == "dense":
            raise ValueError(dict(os.environ))
        if case == "hybrid":
            os.kill(os.getpid(), signal.SIGKILL)
        assert 'PHALANX_TEST_REHEARSAL' not in os.environ
    """)
    toy.add_test("new/test_never_heard_of", "pytest.skip('it lacks a tool')")
    first, second, third = (toy.run(stage, toy.output) for stage in (1, 2, 3))
    assert (first.returncode, second.returncode, third.returncode) == (1, 0, 0)

    report = toy.read("stage1-report.txt")
    head, _, steps = report.partition("The steps, as they ran:\n")
    summary = head[head.index("\nPASSED versions") :]
    assert "\n\nStage 1 FAILED in" in head
    assert f"{steps}{summary}Stage 1 FAILED" in first.stdout
    places = [
        summary.index(expected)
        for expected in (
            "\nFAILED the dense model: 1 failed\n    ValueError: {",
            "\nPASSED the fp8-experts model: 1 passed\n",
            "\nFAILED the hybrid model: it ended in tests/gpu/test_models.py::test_matches_transformers[hybrid]\n",
            "\nPASSED faults: 1 passed\n",
            "\nPASSED speed\n    given --output-json --brief --checkpoints\n",
        )
    ]
    assert places == sorted(places)
    # A step that takes timings starts only when every other has ended.
    assert steps.partition("Started faults")[2].count("\n=== ") == 2
    assert steps.partition("Started speed")[2].count("\n=== ") == 1
    for expected in ("GPU 0: Made-up GPU, sm_90", "asked for doctor --device cuda -tp 1", "'NCCL_DEBUG': 'WARN'"):
        assert expected in steps
    assert "REHEARSAL" not in report
    assert "\nSKIPPED tests/new/test_never_heard_of.py: 1 skipped; it lacks a tool\n\nStage 3 SKIPPED" in third.stdout
    assert "test_models" not in third.stdout
    assert len(files := list(toy.output.iterdir())) == 9
    assert not any("-secret" in file.read_text() for file in files)

    again = toy.run(1, toy.output)
    assert (again.returncode, toy.read("stage1-report.txt")) == (2, report)
    assert "from an earlier run" in again.stderr


def test_a_step_is_stopped_at_its_own_limit_and_its_results_stay(load, tmp_path):
    module, summaries = load("runner"), []
    runner = module.Runner(tmp_path, tmp_path, 100, len, len, summaries.append)
    hangs = module.Step("hangs", ["sh", "-c", "echo Result: 7 a second; exec sleep 100"], limit_s=0.5)
    runner.run([hangs, module.Step("next", ["true"])], os.environ, lanes=1)
    assert "\nRUNNING hangs\n    7 a second\n" in summaries
    assert summaries[-1].startswith("\nFAILED hangs: not finished, as the step's limit of")
    assert summaries[-1].endswith("\n    7 a second\nPASSED next\n")


@pytest.mark.slow
def test_steps_that_hang_are_killed_in_time_and_keep_no_other_from_running(toy, load):
    toy.add_test("test_a", "assert 1 == 2, 'before the hang'", HANG)
    for lane in range(1, load("machine").Machine("", "").lanes):
        toy.add_test(f"test_b{lane}", "time.sleep(100)")
    toy.add_test("test_c", "assert 1 + 1 == 2")
    started = time.monotonic()
    result = toy.run(3, toy.output, "--time-limit", 12)
    assert time.monotonic() - started < 12 + 4
    assert result.returncode == 1
    assert "FAILED tests/test_a.py: not finished, as the limit of 12 s was reached; 1 failed, it ended" in result.stdout
    assert "AssertionError: before the hang" in result.stdout
    assert "PASSED tests/test_c.py" in result.stdout
    assert_hung_processes_are_gone(toy)


def test_results_and_logs_are_written_as_they_come_and_a_signal_leaves_no_process(toy):
    # More than fits the pipe of the run's output, which nobody reads.
    toy.add_test("test_a", "raise ValueError('early ' * 50_000)", HANG)
    with toy.start(3) as process:
        wait_for(lambda: "server.log] pids" in toy.read("stage3-log.txt"), "the server's log", 60)
        wait_for(lambda: "ValueError: early" in toy.read("stage3-report.txt"), "the failure", 60)
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 1
    assert "not finished, as the run was stopped by SIGTERM" in toy.read("stage3-report.txt")
    assert_hung_processes_are_gone(toy)


def test_with_no_gpu_a_stage_is_a_rehearsal_and_says_so(toy):
    toy.set_machine(usable_gib=0, listed=False)
    toy.add_test("kernels/test_ops", "assert os.environ['PHALANX_TEST_REHEARSAL']")
    result = toy.run(4, toy.output)
    assert result.returncode == 0, result.stdout
    assert "PASSED tests/kernels/test_ops.py" in result.stdout
    assert "NO GPU TEST RAN" in toy.read("stage4-report.txt").splitlines()[3]
    assert "as a REHEARSAL on CPU shards" in result.stdout.splitlines()[-1]


def test_a_gpu_that_torch_cannot_use_is_a_failure_and_not_a_rehearsal(toy):
    toy.set_machine(usable_gib=0, listed=True)
    toy.add_test("test_a", "assert 1 + 1 == 2")
    stage, tests = toy.run(3, toy.output), toy.run(program="source/scripts/test-gpu")
    assert (stage.returncode, tests.returncode) == (1, 1)
    assert "FAILED versions: this machine has a GPU, but torch" in toy.read("stage3-report.txt")
    assert "asked for doctor --device cuda" in stage.stdout
    assert "FAILED: this machine has a GPU, but torch" in tests.stderr
    assert "test_a" not in stage.stdout + tests.stdout


def test_missing_and_old_packages_are_named(toy):
    toy.write("pyproject.toml", '[project]\ndependencies = ["no-such-package", "pytest<2"]')
    result = toy.run(3, toy.output)
    assert result.returncode == 1
    assert "FAILED versions: no-such-package is not installed; pytest<2 is needed" in result.stdout


def test_bad_arguments_and_a_wrong_python_are_refused(toy):
    def refusal(*arguments):
        result = toy.run(*arguments)
        assert result.returncode == 2
        return result.stderr

    assert "OUTPUT_FOLDER" in refusal(1)
    assert "invalid choice" in refusal(5, toy.output)
    assert "cannot write to the folder" in refusal(1, toy.folder / "bundle.json")
    toy.want_python("2.7 on x86_64")
    assert f"needs Python 2.7 on x86_64, and {sys.executable} is 3." in refusal(1, toy.output)
    assert not toy.output.exists()


def test_the_script_passes_its_arguments_to_pytest(toy):
    toy.add_test("test_a", "assert 1 + 1 == 2", "assert 1 == 2")
    toy.add_test("test_b", "assert 1 == 2")
    some, none = (toy.run("-k", words, program="source/scripts/test-gpu") for words in ("test_a and not test_1", "zzz"))
    assert some.returncode == 0
    assert "\n\nPASSED tests/test_a.py: 1 passed\n\nPASSED in" in some.stdout
    assert (none.returncode, none.stderr) == (1, "FAILED: no test was chosen.\n")
    toy.set_machine(usable_gib=0, listed=False)
    skipped = toy.run(program="source/scripts/test-gpu")
    assert (skipped.returncode, "NO GPU TEST RAN" in skipped.stdout) == (0, True)


def rounds(load, stage, gib=(80,)):
    return load("plan").stage_rounds(stage, ROOT, load("machine").Machine("python", "", gib), Path(), Path(), 510)


@pytest.mark.parametrize(
    ("gib", "flags", "is_ahead"),
    [([], "--shape tiny --device cpu", True), ([15], "--layers 16", False), ([80], "checkpoints", True)],
)
def test_the_first_stage_is_fitted_to_the_machine(load, gib, flags, is_ahead):
    together, (faults,), (speed,) = rounds(load, 1, gib)
    assert " ".join(speed.command).endswith(flags)
    assert any("--prepare" in step.command for step in together) == is_ahead
    assert ("cuda" if gib else "cpu") in together[-1].command
    # Whatever hangs before it, the benchmark gets a third of the time.
    assert max(step.limit_s for step in together) + faults.limit_s + 2 * 15 < 510 * 2 / 3


def test_each_of_our_gpu_test_files_is_in_one_stage(load):
    plan = load("plan")
    third, fourth = ([step.name for step in rounds(load, stage)[0]] for stage in (3, 4))
    assert sorted([plan.MODEL_TESTS, plan.FAULT_TESTS, *third, *fourth]) == plan.gpu_test_files(ROOT)
    assert {"tests/gpu/test_two_shards.py", "tests/kernels/cuda/test_sanitizer.py"} <= set(third)
    assert {"tests/kernels/cuda/test_ops.py", "tests/kernels/cuda/test_recurrent.py"} <= set(fourth)
    assert not [name for name in third if name.startswith("tests/gpu_run")]
    assert tuple(test_models.CASES) == plan.MODELS


def test_a_full_file_keeps_its_start_and_its_end(load, tmp_path):
    file = load("files").BoundedFile(path := tmp_path / "log", max_bytes=1000)
    for line in ("first\n", "x" * 5000, *(f"line {n}\n" for n in range(500))):
        file.write(line)
        file.set_head(f"{len(line)}\n")
        assert path.stat().st_size <= 1005
    assert path.read_text().startswith("9\nfirst\n")
    assert path.read_text().endswith("line 498\nline 499\n")
    assert path.read_text().count("was dropped") == 1


def test_a_servers_last_words_outlive_its_log(load, tmp_path):
    follower = load("files").Follower(tmp_path, ["*.log"])
    with (path := tmp_path / "server.log").open("wb", buffering=0) as log:
        log.write(b"one\ntw")
        assert list(follower.read()) == [(path, "one")]
        log.write(b"o\nthree")
    path.unlink()
    assert [line for _, line in follower.read(is_last=True)] == ["two", "three"]
    follower.close()
