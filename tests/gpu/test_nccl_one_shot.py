"""The one-shot collectives between two processes: on two GPUs if there are two, and otherwise on one.

As a program this is one rank: python -m tests.gpu.test_nccl_one_shot RANK GPU FOLDER EPOCH...
"""

import contextlib
import faulthandler
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from phalanx.bench.deployment import wait_for
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.one_shot import OneShotGroup
from phalanx.shard.device import devices
from tests.gpu.nccl_drill import ABORT_LIMIT_S, PATIENCE_S, Gpu
from tests.gpu.serving import REHEARSAL

_STUCK_S = 1
_DTYPE = torch.bfloat16


@pytest.mark.gpu
def test_a_peer_is_killed_between_one_shot_replays_and_its_replacement_joins(tmp_path, request):
    if REHEARSAL:
        pytest.skip("The one-shot collectives were NOT TESTED on a GPU: this was a rehearsal")
    if not (gpus := min(torch.cuda.device_count(), 2) if torch.cuda.is_available() else 0):
        pytest.skip("needs an NVIDIA GPU")
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("bfloat16 needs sm_80 or later")
    if gpus == 2 and not torch.cuda.can_device_access_peer(0, 1):
        pytest.skip("The one-shot collectives were NOT TESTED: these GPUs have no peer access")

    with contextlib.ExitStack() as cleanup:
        output = cleanup.enter_context((log := tmp_path / "ranks.log").open("ab"))

        def start(rank, *epochs):
            # NCCL refuses two ranks on one GPU only if it takes them to be on one host.
            sharing = {"NCCL_HOSTID": f"phalanx-{rank}", "NCCL_NET": "Socket"} if gpus == 1 else {}
            command = [sys.executable, "-m", "tests.gpu.test_nccl_one_shot", rank, rank % gpus, tmp_path, *epochs]
            process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | sharing,
                cwd=Path(__file__).parents[2],
                stdout=output,
                stderr=output,
            )
            cleanup.callback(process.kill)
            return process

        def await_end(process):
            wait_for(lambda: process.poll() is not None or survivor.poll(), "a rank", 2.5 * PATIENCE_S)
            return process.returncode

        survivor = start(0, 1, 2)
        assert await_end(start(1, 1)) == -signal.SIGKILL, log.read_text()
        (tmp_path / "dead").write_text("yes")
        assert (await_end(start(1, 2)), await_end(survivor)) == (0, 0), log.read_text()
    where, seconds = "one GPU" if gpus == 1 else "two GPUs", (tmp_path / "left-1-0").read_text()
    note = f"on {where}, a one-shot wait for a dead peer ended in {seconds} s; {(tmp_path / 'timings').read_text()}"
    request.node.user_properties.append(("note", note))


def forcing_one_shot(size):
    always = pb.Choice(ranges=[pb.ChosenRange(largest=2**40, candidate="one-shot")])
    return pb.Join(
        group_choices={f"{op} {size} ranks bfloat16, by bytes": always for op in ("all_reduce", "all_gather")}
    )


def drill(rank, gpu, folder, epochs, die):
    """In epoch 1, rank 1 dies and rank 0 then writes to its inbox. Epoch 2 shows that rank 0 can go on, and times."""

    def tell(what, text="yes"):
        (new := folder / f"{what}.new").write_text(text)
        new.rename(folder / what)

    def hear(what):
        return wait_for(lambda: (folder / what).exists() and (folder / what).read_text(), what, PATIENCE_S)

    def form(name, join):
        group, findings = OneShotGroup(gpu.device, rank, ["127.0.0.1:1"] * 2), mock.Mock()
        if rank == 0:
            tell(f"rendezvous-{name}", group.open())
        group.join(hear(f"rendezvous-{name}"))
        group.choose(_DTYPE, join, findings)
        assert not findings.passed_over.called, findings.mock_calls
        return group, dict(call.args for call in findings.chose_for_group.call_args_list)

    for epoch in epochs:
        group, _ = form(epoch, forcing_one_shot(2))
        assert group.variant, "the ranks could not map each other's memory"
        graph, tensors = _capture_and_replay(group, gpu)
        tell(f"replayed-{epoch}-{rank}")
        hear(f"replayed-{epoch}-{1 - rank}")
        if epoch == 1 and rank == 1:
            return die(group, graph)
        if epoch == 1:
            hear("dead")
            group.replay(graph.replay)
            time.sleep(_STUCK_S)
            assert not gpu.is_idle(), "a collective ended without its peer"
        # In the order of a worker's abort and `Rank.leave`.
        started = time.monotonic()
        group.abort()
        graph.reset()
        group.close()
        devices.check(gpu.device)
        del tensors
        seconds = time.monotonic() - started
        assert seconds < ABORT_LIMIT_S, f"the abort took {seconds:.1f} s"
        tell(f"left-{epoch}-{rank}", f"{seconds:.2f}")

    group, choices = form("timed", pb.Join(may_time_group=True))
    if rank == 0:
        tell("timings", "; ".join(f"{case}: {_describe(choice)}" for case, choice in choices.items()))
    tell(f"timed-{rank}")
    hear(f"timed-{1 - rank}")
    return group.close()


def _describe(choice):
    return ", ".join(
        f"{timing.size} {each.candidate} {1e6 * timing.seconds:.1f} us (NCCL {1e6 * timing.default_seconds:.1f})"
        for each in choice.ranges
        for timing in each.timings
    )


def _capture_and_replay(group, gpu):
    """Returns the graph, and the tensors that must live as long as it may run."""
    ramps = [torch.arange(size, device=gpu.device).remainder(61).to(_DTYPE) for size in (4096, 13, 100_000)]
    inputs = [torch.zeros_like(ramp) for ramp in ramps]
    part = torch.zeros(5, 64 * (group.rank + 1), dtype=_DTYPE, device=gpu.device)

    def collectives():
        return [group.all_reduce(x) for x in inputs], group.all_gather([part], [64, 128])

    graph, outputs = gpu.capture(collectives)
    for number in range(30):
        for x, ramp in zip(inputs, ramps, strict=True):
            x.copy_(ramp * (group.rank + 1) + number)
        part.fill_(2 * number + group.rank)
        # Eager calls and replays share one count of rounds.
        if number % 3:
            group.replay(graph.replay)
        sums, whole = outputs if number % 3 else collectives()
        wait_for(gpu.is_idle, "the collectives", PATIENCE_S)
        for total, ramp in zip(sums, ramps, strict=True):
            assert torch.equal(total, 3 * ramp + 2 * number), f"the sums of round {number} are wrong"
        assert whole.tolist() == [[2 * number] * 64 + [2 * number + 1] * 128] * 5
    return graph, (inputs, part, outputs)


if __name__ == "__main__":
    # A hang then shows where it is.
    faulthandler.dump_traceback_later(2 * PATIENCE_S, exit=True)
    own_rank, own_gpu, own_epochs = int(sys.argv[1]), Gpu(int(sys.argv[2])), map(int, sys.argv[4:])
    drill(own_rank, own_gpu, Path(sys.argv[3]), own_epochs, lambda *_: signal.raise_signal(signal.SIGKILL))
