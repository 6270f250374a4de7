"""The only skips that CI accepts. With --strict-skips any other is a failure, so no missing program can hide a test."""

import pytest

ALLOWED = {
    # Each key is the start of a test's id and a part of its reason. Each value says why CI cannot run that test.
    ("tests/kernels/cuda/", "needs an NVIDIA GPU"): "CI has no GPU. The emulator runs those that it can.",
    ("tests/gpu/test_libnccl.py", "needs an NVIDIA GPU"): "torch's CPU build has no NCCL.",
    ("tests/gpu/test_contexts.py", "needs two NVIDIA GPUs"): "CI has no GPU.",
    ("tests/gpu/test_held_weights.py", "needs an NVIDIA GPU"): "CI has no GPU. A twin runs on the stand-in driver.",
    ("tests/phalanx/test_doctor.py", "needs an NVIDIA GPU"): "CI has no GPU.",
    ("tests/gpu/", "this was a rehearsal"): "The test ran on CPU shards, and must not pass as a test of NCCL.",
    ("tests/kernels/cpu/", "Replays do not cross into the emulator"): "Replays are tested on the host's processor.",
    ("tests/deploy/test_images.py", "installs every dependency"): "Each image's install takes gigabytes and minutes.",
    ("tests/phalanx/test_event_loop.py", "keeps up on asyncio's own loop"): "The workaround tested is not in use.",
}


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on a skip that is not in tests/skips.py")


def _judge(report, config):
    if report.skipped and config.getoption("--strict-skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not any(report.nodeid.startswith(start) and part in reason for start, part in ALLOWED):
            report.outcome, report.longrepr = "failed", f"{reason}. That skip is not on the list in tests/skips.py."
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _judge((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _judge((yield), collector.config)
