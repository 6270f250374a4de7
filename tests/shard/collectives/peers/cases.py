"""The one-shot collectives, from a group down to the kernels. test_one_shot.py runs these in a process of their own."""

import contextlib
import itertools
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import pytest
import torch

from phalanx.bench.deployment import wait_for
from phalanx.kernels.cuda.peers import HEADER_BYTES, inboxes, launches
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives import contest, handover, one_shot
from phalanx.shard.collectives.group import GroupAbortedError
from phalanx.shard.collectives.one_shot import PATH, OneShotGroup
from tests.gpu import test_nccl_one_shot as drill
from tests.shard.collectives.peers.machine import DTYPE, Fault, Machine, load_driver

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    return load_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(autouse=True)
def machine(driver, monkeypatch, request):
    if "full_size" not in request.node.name:
        for module in inboxes, launches:
            monkeypatch.setattr(module, "INBOX_BYTES", 2 * HEADER_BYTES)
    monkeypatch.setattr(contest, "_CHECK_LIMIT_S", 100)
    monkeypatch.setattr(contest, "_CALLS", 2)
    yield (machine := Machine(driver, monkeypatch))
    assert (machine.held.value, machine.graphs, machine.nccl.breaches) == (0, set(), [])
    assert not [path for path in Path("/proc/self/fd").iterdir() if "memfd:inbox" in os.path.realpath(path)]


class Ranks(contextlib.ExitStack):
    def __init__(self, size, deterministic=False):
        super().__init__()
        self.groups = [
            OneShotGroup(torch.device("cpu", r), r, ["127.0.0.1:1"] * size, deterministic) for r in range(size)
        ]
        self.findings = [mock.Mock() for _ in range(size)]
        self.threads = [self.enter_context(ThreadPoolExecutor(1)) for _ in range(size)]
        self.callback(self.each, lambda group: group.close())
        self.callback(lambda: [group.abort() for group in self.groups])
        rendezvous = self.groups[0].open()
        self.each(lambda group: group.join(rendezvous))

    def start(self, call, ranks=None):
        return [self.threads[rank].submit(call, self.groups[rank]) for rank in ranks or range(len(self.groups))]

    def each(self, call):
        return [future.result() for future in self.start(call)]

    def choose(self, join=None):
        join = join or drill.forcing_one_shot(len(self.groups))
        self.each(lambda group: group.choose(DTYPE, join, self.findings[group.rank]))
        return self

    def sums_by(self, machine, size_bytes):
        before, x = machine.launches, torch.ones(size_bytes // 2, dtype=DTYPE)
        assert all(total.eq(len(self.groups)).all() for total in self.each(lambda group: group.all_reduce(x.clone())))
        return "one-shot" if machine.launches > before else "nccl"


def bits(x):
    return x.contiguous().view(torch.uint8)


@pytest.mark.parametrize(("size", "deterministic"), [(2, False), (3, True), (8, False)])
def test_many_rounds_of_odd_sizes_with_late_ranks(machine, size, deterministic):
    draw, noise, rounds = random.Random(size), torch.Generator().manual_seed(0), []
    for _ in range(60):
        if draw.random() < 0.5:
            count, dtype = draw.choice([1, 7, 8, 1025, 4096, 30001]), draw.choice([DTYPE, torch.float32])
            terms = torch.randn(size, count, generator=noise).to(dtype)
            rounds.append((terms, None, sum(terms if deterministic else terms.float()).to(dtype)))
        else:
            rows, unit = draw.choice([1, 3, 50]), draw.choice([1, 8, 64])
            widths = [unit * draw.randrange(4) for _ in range(size - 1)] + [unit]
            # Any bits at all, NaNs included.
            whole = torch.randint(-(2**15), 2**15, (rows, sum(widths)), generator=noise, dtype=torch.int16).view(DTYPE)
            rounds.append((whole.split(widths, 1), widths, whole))

    def run(group):
        chance, entered = random.Random(group.rank), group.entered
        for given, widths, expected in rounds:
            if chance.random() < 0.1:
                time.sleep(0.003)
            x = given[group.rank]
            if widths:
                got = group.all_gather(x.tensor_split(chance.choice([1, 2]), 1), widths)
            else:
                # In the middle of a larger tensor, and on some ranks not aligned.
                start = chance.choice([8, 9])
                room = torch.cat([x.new_ones(start), x, x.new_ones(8)])
                got = group.all_reduce(room[start:-8])
                assert room[:start].eq(1).all() and room[-8:].eq(1).all()
            assert torch.equal(bits(got), bits(expected))
        return group.entered - entered

    with Ranks(size, deterministic) as ranks:
        calls = ranks.choose() and machine.nccl.of(0).calls
        assert ranks.each(run) == [len(rounds)] * size
        assert machine.nccl.of(0).calls == calls


def test_a_deterministic_sum_has_the_same_bits_by_either_way(machine):
    terms = torch.randn(3, 2**17, generator=torch.Generator().manual_seed(0)).to(DTYPE)
    with Ranks(3, deterministic=True) as ranks:
        small = ranks.choose().each(lambda group: group.all_reduce(terms[group.rank, :999].clone()))
        before = machine.launches
        large = ranks.each(lambda group: group.all_reduce(terms[group.rank].repeat(2)))
        assert machine.launches == before
    assert all(torch.equal(total[:999], small[0]) for total in small + large)


def test_full_size_inboxes_take_their_largest_message_and_nccl_the_next(machine):
    with Ranks(2) as ranks:
        assert [ranks.choose().sums_by(machine, 8 << 20), ranks.sums_by(machine, (8 << 20) + 2)] == ["one-shot", "nccl"]


def test_an_abort_ends_a_wait_for_a_peer_that_has_left_and_later_kernels_send_nothing(machine):
    with Ranks(3) as ranks:
        first, second, gone = ranks.choose().groups
        ranks.threads[2].submit(gone.close).result()
        stuck = ranks.start(lambda group: group.all_reduce(torch.ones(9)), [0, 1])
        wait_for(lambda: first.entered == second.entered > gone.entered, "the ranks to enter")
        assert not wait(stuck, 0.05).done
        first.abort()
        stuck[0].result()
        assert not stuck[1].done()
        with pytest.raises(GroupAbortedError):
            first.all_reduce(torch.ones(9))
        # As a kernel would that was queued before the abort.
        assert ranks.threads[0].submit(first._one_shot.all_reduce, torch.full([9], 5.0)).result().eq(5).all()


def test_the_first_group_times_and_later_groups_take_its_choice(machine, monkeypatch):
    timed, time_in_graph = {}, contest.time_in_graph

    def noting_size(council, collective, x):
        timed[council.group.rank] = x.nbytes
        return time_in_graph(council, collective, x)

    monkeypatch.setattr(contest, "time_in_graph", noting_size)
    # Rank 0 alone would always take the one-shot kernels.
    machine.milliseconds = lambda rank, name: 10 if name == "nccl" else 1 + rank * timed[rank] / 16384
    with Ranks(3) as ranks:
        ranks.choose(pb.Join(may_time_group=True))
        assert [ranks.sums_by(machine, size) for size in (2, 65536, 65538)] == ["one-shot", "one-shot", "nccl"]
        reports = [dict(call.args for call in each.chose_for_group.call_args_list) for each in ranks.findings]
        variant = ranks.groups[0].variant
    assert reports[0] == reports[1] == reports[2] and len(reports[0]) == 2
    small, large = reports[0]["all_gather 3 ranks bfloat16, by bytes"].ranges
    assert (small.candidate, small.largest, large.candidate) == ("one-shot", 65536, "nccl")
    assert (small.timings[0].seconds, small.timings[0].default_seconds) == pytest.approx((1.5e-3 / 2, 10e-3 / 2))

    timed.clear()
    for size, way in (3, "one-shot"), (2, "one-shot"), (4, "nccl"):
        with Ranks(size) as ranks:
            assert ranks.choose(pb.Join(group_choices=reports[0])).sums_by(machine, 65536) == way
            assert (ranks.groups[0].variant == variant) == (way == "one-shot")
            assert not timed and not ranks.findings[0].chose_for_group.called


def test_kernels_that_never_win_hold_no_memory(machine):
    machine.milliseconds = lambda rank, name: 1 if name == "nccl" else 2
    with Ranks(2) as ranks:
        assert ranks.choose(pb.Join(may_time_group=True)).sums_by(machine, 64) == "nccl"
        assert (machine.held.value, ranks.groups[0].variant, ranks.findings[0].chose_for_group.call_count) == (0, "", 2)


@pytest.mark.parametrize(
    ("fault", "reason", "is_final"),
    [
        (Fault.NO_PEER_ACCESS, "on rank 1, the GPU of rank 0 is on another machine, hidden, or has no peer", False),
        (Fault.NO_MEMORY, "on rank 1, Allocating an inbox failed with CUDA_ERROR_OUT_OF_MEMORY", False),
        (Fault.NO_IMPORT, "on rank 1, Importing an inbox failed", False),
        ("hidden", "on rank 0, the GPU of rank 1 is on another machine", False),
        ("namespace", "another network namespace", False),
        ("user", "another user", False),
        (Fault.LOST_WRITES, "on rank 0, the other ranks' writes did not arrive", True),
        ("wrong", "on rank 1, an all-gather gave a wrong result", True),
        ("uncapturable", "on rank 1, no capture", True),
    ],
)
def test_what_one_rank_lacks_leaves_every_rank_on_nccl(machine, monkeypatch, fault, reason, is_final):
    def on_rank_1(owner, name, change):
        original = getattr(owner, name)

        def call(*arguments):
            result = original(*arguments)
            return change(result) if machine.rank == 1 else result

        monkeypatch.setattr(owner, name, call)

    def refuse_capture(graph):
        graph.capture_begin = mock.Mock(side_effect=RuntimeError("no capture"))
        return graph

    match fault:
        case "hidden":
            on_rank_1(inboxes, "gpu_uuid", lambda uuid: uuid[::-1])
        case "namespace":
            on_rank_1(handover, "_address", lambda address: f"{address}-apart")
        case "user":
            on_rank_1(os, "geteuid", lambda user: user + 1)
        case "wrong":
            on_rank_1(launches.OneShot, "all_gather", lambda whole: whole.flip(0))
        case "uncapturable":
            on_rank_1(torch.cuda, "CUDAGraph", refuse_capture)
        case _:
            machine.faults[1] = fault
    if fault == Fault.LOST_WRITES:
        monkeypatch.setattr(contest, "_CHECK_LIMIT_S", 0.1)
    monkeypatch.setattr(one_shot, "log", log := mock.Mock())
    with Ranks(2) as ranks:
        assert ranks.choose(pb.Join(may_time_group=True)).sums_by(machine, 64) == "nccl"
        assert (machine.held.value, len({group.entered for group in ranks.groups})) == (0, 1)
    assert [reason in call.kwargs["reason"] for call in log.info.call_args_list] == [True, True], log.mock_calls
    for findings in ranks.findings:
        told = [(call[0], call.args[0]) for call in findings.mock_calls]
        assert told == [("checking", PATH), *[("passed_over", PATH)] * is_final, ("checking", "")]


def test_a_candidate_that_was_passed_over_is_not_touched_again(machine):
    join = drill.forcing_one_shot(2)
    join.may_time_group = True
    join.tuning.passed_over.append(PATH)
    with Ranks(2) as ranks:
        assert ranks.choose(join).sums_by(machine, 64) == "nccl"
        assert (machine.launches, machine.held.value, ranks.findings[0].mock_calls) == (0, 0, [])


@pytest.mark.parametrize("calls", [1, 4, 5, 6, 7, 8, 11, 13])
def test_a_rank_that_stops_at_any_point_of_the_choosing_holds_up_no_abort(machine, calls):
    with Ranks(2) as ranks:
        frozen, queue, count = ranks.groups[1], ranks.groups[1]._queue, itertools.count(1)

        def queue_or_freeze(*arguments):
            if next(count) == calls:
                stopped.append(True)
                frozen.aborted.wait()
            return queue(*arguments)

        frozen._queue, stopped, machine.milliseconds = queue_or_freeze, [], lambda rank, name: 1
        choosing = ranks.start(lambda group: group.choose(DTYPE, pb.Join(may_time_group=True), mock.Mock()))
        wait_for(lambda: stopped, "rank 1 to stop", 20)
        ranks.groups[0].abort()
        assert isinstance(choosing[0].exception(), GroupAbortedError)
        ranks.threads[0].submit(ranks.groups[0].close).result()
        assert not choosing[1].done()


def test_the_drill_for_real_gpus_passes(machine, tmp_path, monkeypatch):
    class HostGpu:
        def __init__(self, rank):
            self.device, self._stream, self._replay = torch.device("cpu", rank), ThreadPoolExecutor(1), None

        def capture(self, launch):
            (graph := torch.cuda.CUDAGraph()).capture_begin("thread_local")
            result = launch()
            graph.capture_end()
            graph.replay = lambda replay=graph.replay: setattr(self, "_replay", self._stream.submit(replay))
            return graph, result

        def is_idle(self):
            return not self._replay or self._replay.done()

    def die(group, graph):
        graph.reset()
        group.close()

    def synchronize():
        wait_for(gpus[machine.rank].is_idle, "the stream")

    gpus = [HostGpu(0), HostGpu(1)]
    monkeypatch.setattr(torch.cuda.current_stream(0), "synchronize", synchronize)
    monkeypatch.setattr(drill, "_STUCK_S", 0.05)
    with ThreadPoolExecutor(2) as pool:
        survivor = pool.submit(drill.drill, 0, gpus[0], tmp_path, [1, 2], die)
        for epoch in 1, 2:
            pool.submit(drill.drill, 1, gpus[1], tmp_path, [epoch], die).result()
            (tmp_path / "dead").write_text("yes")
        survivor.result()
    assert "all_reduce 2 ranks" in (tmp_path / "timings").read_text()
