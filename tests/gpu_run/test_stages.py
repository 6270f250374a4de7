"""A bundle's `run` and scripts/test-gpu, on made-up steps."""

import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from phalanx.bench.deployment import wait_for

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


def test_three_stages_share_a_folder_and_go_on_past_a_failure(toy):
    toy.environment |= {"HF_TOKEN": "first-secret", "NVIDIA_API_KEY": "second-secret", "NCCL_DEBUG": "WARN"}
    toy.add_test("gpu/test_generation", "raise ValueError(dict(os.environ))", "assert 1 + 1 == 2")
    toy.add_test("kernels/cuda/test_ops", "os.kill(os.getpid(), signal.SIGKILL)")
    toy.add_test("kernels/cuda/test_sample", "assert 'PHALANX_TEST_REHEARSAL' not in os.environ")
    toy.add_test("new/test_never_heard_of", "pytest.skip('it lacks a tool')")
    toy.write("benchmarks/gpu.py", "import sys; open(sys.argv[2], 'w').write(repr(sys.argv[3:]))")
    first, second, third = (toy.run(stage, toy.output) for stage in (1, 2, 3))
    assert (first.returncode, second.returncode, third.returncode) == (1, 0, 0)

    report = toy.read("stage1-report.txt")
    assert report == first.stdout
    for expected in (
        "GPU 0: Made-up GPU, sm_90",
        "asked for doctor --device cuda -tp 1",
        "\nFAILED tests/gpu/test_generation.py: 1 failed, 1 passed\n",
        "\nFAILED tests/kernels/cuda/test_ops.py: it ended in tests/kernels/cuda/test_ops.py::test_0\n",
        "\nPASSED tests/kernels/cuda/test_sample.py: 1 passed\n",
        "'NCCL_DEBUG': 'WARN'",
        "Stage 1 FAILED",
    ):
        assert expected in report
    assert "REHEARSAL" not in report
    assert toy.read("stage2-benchmark.json") == "[]"
    assert "\nSKIPPED tests/new/test_never_heard_of.py: 1 skipped; it lacks a tool\n\nStage 3 SKIPPED" in third.stdout
    assert "test_generation" not in third.stdout
    assert len(files := list(toy.output.iterdir())) == 7
    assert not any("-secret" in file.read_text() for file in files)

    again = toy.run(1, toy.output)
    assert (again.returncode, toy.read("stage1-report.txt")) == (2, report)
    assert "from an earlier run" in again.stderr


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
    toy.add_test("gpu/test_generation", "assert os.environ['PHALANX_TEST_REHEARSAL']")
    result = toy.run(1, toy.output)
    assert result.returncode == 0, result.stdout
    assert "asked for doctor --device cpu" in result.stdout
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
    assert "invalid choice" in refusal(4, toy.output)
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


@pytest.mark.parametrize(("gib", "flags"), [([], ["--shape", "tiny", "--device", "cpu"]), ([15], ["--layers", "16"])])
def test_the_benchmark_is_fitted_to_the_machine(load, gib, flags):
    (step,) = load("plan").stage_steps(2, ROOT, load("machine").Machine("python", "", gib), Path("out.json"))
    assert step.command == ["python", "benchmarks/gpu.py", "--output-json", "out.json", *flags]


def test_each_of_our_gpu_test_files_is_in_one_stage(load):
    plan, machine = load("plan"), load("machine").Machine("python", "", [80])
    first, third = ([step.name for step in plan.stage_steps(stage, ROOT, machine, Path())] for stage in (1, 3))
    assert sorted(first + third) == ["doctor", *plan.gpu_test_files(ROOT)]
    assert {"tests/gpu/test_device_faults.py", "tests/kernels/cuda/test_ops.py"} <= set(first)
    assert {"tests/gpu/test_hybrids.py", "tests/kernels/cuda/test_recurrent.py"} <= set(first)
    assert {
        "tests/kernels/cuda/test_hybrids.py",
        "tests/phalanx/test_doctor.py",
        "tests/kernels/cuda/test_sanitizer.py",
    } <= set(third)
    assert not [name for name in third if name.startswith("tests/gpu_run")]


def test_a_full_file_keeps_its_start_and_its_end(load, tmp_path):
    file = load("files").BoundedFile(path := tmp_path / "log", max_bytes=1000)
    for line in ("first\n", "x" * 5000, *(f"line {n}\n" for n in range(500))):
        file.write(line)
        assert path.stat().st_size <= 1000
    assert path.read_text().startswith("first\n")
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
