"""`phalanx doctor`, with real processes. GPU verdicts come from made-up facts, and from a stand-in for the driver."""

import inspect
import os
import re
import signal
import subprocess
import sys
from dataclasses import asdict, replace

import psutil
import pytest
import torch

from phalanx.bench.deployment import wait_for
from phalanx.doctor import examination, kernels, sums, verdicts
from phalanx.doctor.facts import DriverFacts, Gpu, HostFacts, Torch
from phalanx.doctor.ranks import ProbeError, ProbeLostError, Ranks
from phalanx.doctor.tasks import Tasks
from phalanx.errors import PhalanxError
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.telemetry.tuning import describe_card
from phalanx.shard.collectives.group import Group
from phalanx.shard.service.worker_process import WORKER_MODULE_VARIABLE
from tests.commands import phalanx
from tests.shard.planted import PATHS, plant

GIB = 1 << 30
DRIVER = DriverFacts(cards=2, cuda=12080, release="570.86")
H100, T4 = Gpu("H100", 90, 80 * GIB, 0), Gpu("T4", 75, 15 * GIB, None)
TORCH = Torch("2.11.0", "12.8", ["sm_75", "sm_80", "sm_90"], "2.28.9", [H100, H100])
HOST = HostFacts(cores=8, instruction_set="avx2", shm_free_bytes=GIB, memlock_bytes=None, infiniband=False)

STAND_IN = """
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0; }
int cuInit(unsigned flags) {
    switch (*getenv("DRIVER_FAULT")) {
        case 'c': _exit(9);
        case 'h': puts("hanging"); fflush(stdout); for (;;) pause();
        default: return 803;
    }
}
"""
NEWER_TORCH = """
import torch
from phalanx.shard.worker import worker

torch.version.cuda, torch.cuda.is_available = "13.0", lambda: False
worker.main()
"""


@pytest.fixture(scope="module")
def broken_driver(tmp_path_factory):
    """The environment in which the driver's library hangs, crashes or refuses."""
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"], input=STAND_IN.encode(), check=True
    )
    return lambda fault: {**os.environ, "LD_LIBRARY_PATH": str(folder), "DRIVER_FAULT": fault}


def checks(output):
    return re.findall(r"^(ok|warn|FAIL) +(\S+)", output, re.MULTILINE)


def test_with_no_usable_gpu_it_says_why_and_checks_the_cpu(broken_driver):
    result = phalanx("doctor", "-tp", 2, env=broken_driver("refuse"))
    assert result.returncode == 0, result.stdout + result.stderr
    found = checks(result.stdout)
    assert found[0] == ("warn", "driver")
    assert found[2:] == [("ok", "kernels"), ("ok", "all-reduce"), ("ok", "abort")]
    assert "2 shards over a shared buffer, right sums" in result.stdout
    assert "Ready to serve with --device cpu --tensor-parallel-size 2." in result.stdout


@pytest.mark.parametrize(
    ("fault", "flags", "said"),
    [
        ("refuse", ["--device", "cuda"], r"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH\n +Fix: .*reboot"),
        ("hang", ["--timeout", 1], r"rank 0 \(pid \d+\) did not finish starting the driver in 1 s"),
        ("crash", [], r"rank 0 \(pid \d+\) exited with code 9 while starting the driver"),
    ],
)
def test_a_broken_driver_fails(broken_driver, fault, flags, said):
    result = phalanx("doctor", *flags, env=broken_driver(fault))
    assert (result.returncode, checks(result.stdout), result.stderr) == (1, [("FAIL", "driver")], "")
    assert re.search(said, result.stdout)


@pytest.mark.parametrize(("device", "level"), [("auto", "warning"), ("cuda", "error"), ("cpu", None)])
def test_a_server_says_when_the_driver_is_too_old_for_torch(broken_driver, deployment, tiny, tmp_path, device, level):
    (tmp_path / "newer_torch.py").write_text(NEWER_TORCH)
    deployment.environment |= {"LD_LIBRARY_PATH": broken_driver("refuse")["LD_LIBRARY_PATH"], "DRIVER_FAULT": "refuse"}
    deployment.environment |= {WORKER_MODULE_VARIABLE: "newer_torch", "PYTHONPATH": str(tmp_path)}
    server = deployment.serve(tiny, "--device", device)
    assert server.wait() == 1 if device == "cuda" else server.wait_serving()["device"] == "cpu"
    pattern = r"driver is too old for torch: it runs CUDA up to 12\.4, and torch \S+ needs 13\.0; upgrade the driver"
    assert [line["level"] for line in server.log() if re.search(pattern, line["event"])] == [level] * bool(level)


def test_ctrl_c_leaves_nothing(broken_driver):
    command = [sys.executable, "-P", "-m", "phalanx", "doctor"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=broken_driver("hang"), process_group=0, **pipes) as doctor:
        assert doctor.stdout.readline() == b"hanging\n"
        (probe,) = psutil.Process(doctor.pid).children()
        os.killpg(doctor.pid, signal.SIGINT)
        assert doctor.communicate(timeout=60) == (b"", b"")
    assert doctor.returncode == 130
    assert not probe.is_running()


def test_a_rank_that_freezes_in_a_group_is_named_and_its_peer_is_not():
    ranks = Ranks(timeout_s=120)
    try:
        ranks.grow(2)
        pids = [rank.child.pid for rank in ranks._ranks]
        ranks.ask("importing", "import_torch")
        ranks.ask("loading", "load_kernels", threads=1)
        rendezvous, _ = ranks.ask("opening", "open_group", ranked=True, size=2, transport=pb.TRANSPORT_SHARED_BUFFER)
        ranks.ask("joining", "join", rendezvous=rendezvous)
        os.kill(pids[1], signal.SIGSTOP)
        wait_for(lambda: psutil.Process(pids[1]).status() == psutil.STATUS_STOPPED, "the rank to stop")
        with pytest.raises(ProbeLostError, match=rf"^rank 1 \(pid {pids[1]}\) froze while summing"):
            ranks.ask("summing", "all_reduce", size_bytes=8192, repeats=1)
    finally:
        assert ranks.close() == []
    assert not any(map(psutil.pid_exists, pids))


def test_wrong_sums_are_found():
    ops = ReferenceOps(torch.device("cpu"), torch.bfloat16)
    with pytest.raises(PhalanxError, match="4,096 of 4,096 sums are wrong"):
        sums.all_reduce_s(ops, Group(rank=0, size=2), 8192, repeats=1)


@pytest.mark.slow
def test_it_times_the_kernels_of_a_made_up_layer(monkeypatch, tmp_path):
    monkeypatch.setenv("PHALANX_KERNEL_CACHE", str(tmp_path))
    card, failed = Tasks().choose_kernels([], 1000)
    assert not failed and card["bytes_per_s"]
    assert "linear 3072x1024" in {case.removesuffix(" compact") for case in card["cases"]}
    assert all(chosen["timings"] for choice in card["cases"].values() for chosen in choice["ranges"])


def test_every_op_is_checked_and_a_wrong_one_is_named(monkeypatch):
    plant(monkeypatch.setattr, "gelu")
    passed, failed = kernels.self_check(lambda avoided: CpuOps(torch.bfloat16, 1, avoided=avoided))
    assert list(failed) == ["gelu"]
    of_some_families = "route expert_linear mix_experts scale gelu_gate clamped_gate head_squares norm_across"
    of_hybrids = "convolve gated_convolve delta_rule selective_scan norm_groups join_columns sigmoid_gate squared_relu"
    of_some_families += f" {of_hybrids} float_linear route_biased"
    assert {*passed, *failed} == {*PATHS.values(), *of_some_families.split()}


def gpus(*found, shards=1, **changes):
    return verdicts.judge_gpus(replace(TORCH, gpus=list(found), **changes), shards)


@pytest.mark.parametrize(
    ("found", "levels", "said"),
    [
        ([verdicts.judge_driver(DRIVER)], "ok", "570.86, for CUDA up to 12.8"),
        ([verdicts.judge_driver(DriverFacts())], "FAIL", "no NVIDIA GPU"),
        ([verdicts.judge_driver(DriverFacts(cards=1))], "FAIL", "--gpus all"),
        ([verdicts.judge_driver(replace(DRIVER, error="CUDA_ERROR_NO_DEVICE", visible_devices=""))], "FAIL", "is ''"),
        ([verdicts.judge_torch(replace(TORCH, cuda="12.9"), DRIVER)], "ok", "12.9"),
        ([verdicts.judge_torch(replace(TORCH, cuda="13.0"), DRIVER)], "FAIL", "CUDA 12.8 or earlier"),
        ([verdicts.judge_torch(replace(TORCH, cuda=""), DRIVER)], "FAIL", "without CUDA"),
        ([verdicts.judge_torch(replace(TORCH, gpus=[]), DRIVER)], "FAIL", "finds no GPU"),
        (gpus(T4), "ok", "no bfloat16"),
        (gpus(Gpu("L4", 89, 22 * GIB, 0)), "ok", "sm_89, bfloat16, 22.0 GiB"),
        (gpus(Gpu("V100", 70, 16 * GIB, 0)), "FAIL", "sm_75 (T4) or later"),
        (gpus(H100, Gpu("V100", 70, 16 * GIB, 0)), "ok warn", "sm_75"),
        (gpus(Gpu("RTX 5090", 120, 32 * GIB, 0)), "FAIL", "a build for sm_120"),
        (gpus(Gpu("RTX 5090", 120, 32 * GIB, 0), architectures=["sm_90a", "compute_90"]), "ok", "sm_120"),
        (gpus(replace(H100, held_bytes=60 * GIB)), "warn", "60.0 GiB held by other processes Only 25% is free"),
        (gpus(H100, shards=2), "ok FAIL", "shards: 2, GPUs: 1"),
        (gpus(H100, T4, shards=2), "ok ok warn", "mixes H100 and T4"),
        (verdicts.judge_nccl(TORCH, replace(HOST, memlock_bytes=65536)), "ok ok ok", "64 KiB"),
        (verdicts.judge_nccl(TORCH, replace(HOST, memlock_bytes=65536, infiniband=True)), "ok ok warn", "memlock=-1"),
        (verdicts.judge_nccl(TORCH, replace(HOST, shm_free_bytes=64 << 20)), "ok warn ok", "--shm-size 1g"),
        (verdicts.judge_nccl(replace(TORCH, nccl=""), HOST), "FAIL ok ok", "brings none"),
        ([verdicts.judge_transports({"P2P/CUMEM", "NET/Socket"})], "warn", "fell back to sockets"),
        ([verdicts.judge_cpu(HOST, 8)], "ok", "avx2"),
        ([verdicts.judge_cpu(HOST, 9)], "warn", "share cores"),
        ([verdicts.judge_cpu(replace(HOST, instruction_set="portable"), 1)], "warn", "AVX2"),
        ([verdicts.judge_cpu(replace(HOST, instruction_set=""), 1)], "FAIL", "not built"),
    ],
)
def test_verdicts(found, levels, said):
    assert [verdict.level for verdict in found] == levels.split()
    assert said in " ".join(f"{verdict.finding} {verdict.fix}" for verdict in found)
    assert all(bool(verdict.fix) == (verdict.level != "ok") for verdict in found)


CARD = describe_card(pb.Card(name="a card"), {})
ANSWERS = {
    "describe_driver": asdict(DRIVER),
    "describe_torch": asdict(TORCH),
    "describe_host": asdict(HOST),
    "self_check": (["add_norm"], {}),
    "join": ["P2P/CUMEM"],
    "all_reduce": 1e-4,
    "choose_kernels": (CARD, {}),
}


@pytest.mark.parametrize(
    ("shards", "device", "changes", "checked", "ending"),
    [
        (2, "auto", {}, "cuda", "ok memlock, ok NVRTC, ok kernels, ok transport, ok all-reduce, ok abort, ok tuning"),
        (1, "cuda", {}, "cuda", "ok GPU 1, ok NVRTC, ok kernels, ok all-reduce, ok tuning"),
        (1, "cuda", {"choose_kernels": ProbeLostError()}, "cuda", "ok all-reduce, warn tuning"),
        (1, "cuda", {"choose_kernels": (CARD, {"linear/a": "wrong"})}, "cuda", "ok tuning, warn tuning"),
        (2, "cuda", {"load_kernels": ProbeError()}, "cuda", "FAIL NVRTC, ok transport, ok all-reduce, ok abort"),
        (2, "cuda", {"self_check": ProbeLostError()}, "cuda", "ok NVRTC, FAIL kernels"),
        (1, "cuda", {"self_check": ([], {"sample": "wrong"})}, "cuda", "warn kernels, ok all-reduce, ok tuning"),
        (2, "auto", {"join": ProbeLostError()}, "cuda", "ok kernels, FAIL all-reduce"),
        (3, "cuda", {}, "", "ok GPU 1, FAIL GPUs"),
        (3, "auto", {"join": []}, "cpu", "warn GPUs, ok CPU, ok kernels, ok all-reduce, ok abort"),
        (
            1,
            "auto",
            {"describe_driver": asdict(DriverFacts())},
            "cpu",
            "ok driver, ok CPU, ok kernels, ok all-reduce",
        ),
    ],
)
def test_the_order_of_checks_on_made_up_gpus(monkeypatch, shards, device, changes, checked, ending):
    def ask(_, phase, task, ranked=False, **arguments):
        if task not in ("describe_driver", "import_torch"):
            inspect.signature(getattr(Tasks, task)).bind(None, **arguments, **({"rank": 0} if ranked else {}))
        if isinstance(answer := (ANSWERS | changes).get(task), Exception):
            raise answer
        return [answer] * shards

    monkeypatch.setattr(Ranks, "grow", lambda *_: None)
    monkeypatch.setattr(Ranks, "ask", ask)
    found = []
    assert examination.Examination(shards, device, 1, found.append).run() == checked
    assert ", ".join(f"{verdict.level} {verdict.check}" for verdict in found).endswith(ending)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_on_gpus():
    shards = min(torch.cuda.device_count(), 2)
    result = phalanx("doctor", "--device", "cuda", "-tp", shards)
    assert result.returncode == 0, result.stdout + result.stderr
    assert {("ok", "driver"), ("ok", "torch"), ("ok", "NVRTC"), ("ok", "kernels")} <= set(checks(result.stdout))
    assert not {("warn", "kernels"), ("warn", "tuning")} & set(checks(result.stdout)), result.stdout
    assert "% of bandwidth" in result.stdout and "% of peak" in result.stdout
    assert ("over NCCL, right sums" in result.stdout) == (shards > 1)
