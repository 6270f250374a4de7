"""NcclGroup and its binding, against a stand-in for the library. tests/gpu has the real one."""

import ctypes
import itertools
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from phalanx.bench.deployment import wait_for
from phalanx.errors import ConfigError
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives import libnccl, new_group
from phalanx.shard.collectives.group import GroupAbortedError, PeerLostError
from phalanx.shard.device import devices
from tests.shard.collectives.fake_nccl import FakeNccl

pytestmark = pytest.mark.timeout(60)

STREAM = 0x7F00_0000_1234


@pytest.fixture(autouse=True)
def nccl(monkeypatch):
    fake = FakeNccl()
    monkeypatch.setattr(ctypes, "CDLL", lambda name: fake)
    monkeypatch.setattr(os, "environ", {"NCCL_COMM_BLOCKING": "1"})
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=STREAM))
    yield fake
    libnccl.load.cache_clear()
    libnccl.capture_log.cache_clear()
    assert fake.breaches == []


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(4)
    yield pool
    pool.shutdown(wait=False)


def new_groups(size, deterministic=False, transport=pb.TRANSPORT_NCCL):
    ops = SimpleNamespace(device=torch.device("cpu"), deterministic=deterministic)
    return [new_group(transport, ops, rank, ["127.0.0.1:1"] * size) for rank in range(size)]


def joined(pool, *arguments):
    groups = new_groups(*arguments)
    rendezvous = groups[0].open()
    list(pool.map(lambda group: group.join(rendezvous), groups))
    return groups


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_two_epochs_in_one_process(nccl, pool, dtype):
    def run(group):
        gathered = group.gather(torch.full((2, 2 - group.rank), group.rank + 1, dtype=dtype), [2, 1])
        parts = [torch.full((2, 1), group.rank + 1, dtype=dtype)] * (2 - group.rank)
        assert group.all_gather(parts, [2, 1]).tolist() == [[1, 1, 2]] * 2
        total = group.all_reduce(torch.arange(4, dtype=dtype)[::2] + group.rank)
        tokens = group.broadcast(torch.tensor([7 + group.rank], dtype=torch.int32))
        return gathered.tolist(), total.tolist(), tokens.tolist()

    for _ in range(2):
        groups = joined(pool, 2)
        first, second = pool.map(run, groups)
        assert first == ([[1, 1, 2]] * 2, [1, 5], [7])
        assert second[1:] == first[1:]
        assert {name for group in groups for name in group.transports} == {"NET/Socket"}
        for group in groups:
            group.close()
            with pytest.raises(GroupAbortedError):
                run(group)
    assert [communicator.freed for communicator in nccl.communicators] == [True] * 4
    assert nccl.streams == {STREAM}
    assert [os.environ[f"NCCL_{name}"] for name in ("SOCKET_IFNAME", "COMM_BLOCKING")] == ["lo", "0"]


@pytest.mark.parametrize(
    ("transport", "deterministic", "in_order"),
    [(pb.TRANSPORT_NCCL, True, True), (pb.TRANSPORT_NCCL, False, False), (pb.TRANSPORT_GLOO, False, True)],
)
def test_deterministic_sums_are_in_rank_order_in_any_batch(pool, transport, deterministic, in_order):
    terms = torch.randn(3, 9, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    groups = joined(pool, 3, deterministic, transport)
    for rows in (1, 9):
        for total in pool.map(lambda group, x: group.all_reduce(x.clone()), groups, terms[:, :rows]):
            assert torch.equal(total, (terms[0] + terms[1] + terms[2])[:rows]) == in_order
    for group in groups:
        group.close()


def test_gloo_gathers_and_broadcasts_and_leaves_its_input_alone(pool):
    def run(group):
        tokens = torch.tensor([7 + group.rank], dtype=torch.int32)
        gathered = group.gather(torch.full((1, 2 - group.rank), group.rank + 1.0), [2, 1])
        results = group.broadcast(tokens).tolist(), tokens.tolist(), gathered.tolist()
        return results[: 3 - group.rank]

    groups = joined(pool, 2, False, pb.TRANSPORT_GLOO)
    assert list(pool.map(run, groups)) == [([7], [7], [[1, 1, 2]]), ([7], [8])]
    for group in groups:
        group.close()


def test_an_abort_ends_a_join_that_no_peer_comes_to(nccl, pool):
    group = new_groups(2)[0]
    join = pool.submit(group.join, group.open())
    wait_for(lambda: nccl.communicators, "the communicator")
    group.abort()
    assert isinstance(join.exception(), GroupAbortedError)
    group.close()
    assert nccl.of(0).freed


def test_the_abort_selects_its_gpu_and_goes_on_if_that_is_broken(nccl, pool, monkeypatch):
    def broken(device):
        threads.append(threading.current_thread().name)
        raise RuntimeError("CUDA error")

    (group,), threads = joined(pool, 1), []
    monkeypatch.setattr(torch.cuda, "set_device", broken)
    group.close()
    assert (threads, nccl.of(0).freed) == (["nccl-abort"], True)


def test_a_join_has_a_deadline(nccl, monkeypatch):
    monkeypatch.setattr("phalanx.shard.collectives.nccl.JOIN_TIMEOUT", timedelta(seconds=0.05))
    group = new_groups(2)[0]
    with pytest.raises(PeerLostError, match=r"did not connect within 0\.05 s"):
        group.join(group.open())
    group.close()
    assert nccl.of(0).freed


def test_no_communicator_is_made_after_an_abort(nccl):
    group = new_groups(2)[0]
    rendezvous = group.open()
    group.close()
    with pytest.raises(GroupAbortedError):
        group.join(rendezvous)
    assert nccl.communicators == []


def test_an_abort_frees_a_stuck_replay_and_close_waits_for_the_graph(nccl, pool):
    groups = joined(pool, 2)
    assert groups[0].capturable
    inputs = [torch.zeros(2), torch.zeros(2)]
    for group, x in zip(groups, inputs, strict=True):
        nccl.of(group.rank).capture = []
        group.all_reduce(x)
        x.fill_(group.rank + 1)
    list(pool.map(lambda group: group.replay(*nccl.of(group.rank).graphs), groups))
    assert [x.tolist() for x in inputs] == [[3, 3]] * 2

    survivor, (graph,) = groups[0], nccl.of(0).graphs
    stuck = pool.submit(survivor.replay, graph)
    wait_for(lambda: nccl.of(0).calls == 3, "the kernel")
    survivor.abort()
    stuck.result()
    with pytest.raises(GroupAbortedError):
        survivor.replay(graph)
    closing = pool.submit(survivor.close)
    assert not wait([closing], 0.1).done
    nccl.destroy_graphs(0)
    closing.result()
    assert nccl.of(0).freed


def test_an_abort_lets_a_launch_finish_before_its_capture_ends(nccl, pool, monkeypatch):
    monkeypatch.setattr("phalanx.shard.collectives.nccl._LAUNCH_GRACE_S", 30)
    group = joined(pool, 2)[0]
    nccl.of(0).capture = []
    nccl.launching.clear()
    capture = pool.submit(group.all_reduce, torch.ones(1))
    wait_for(lambda: nccl.streams, "the launch")
    group.abort()
    assert not wait([capture], 0.1).done
    nccl.launching.set()
    assert isinstance(capture.exception(), GroupAbortedError)
    nccl.of(0).capture = None
    nccl.destroy_graphs(0)
    group.close()


def test_aborts_at_any_moment_never_meet_a_call(nccl, pool, monkeypatch):
    monkeypatch.setattr("phalanx.shard.collectives.nccl._LAUNCH_GRACE_S", 0.001)
    chance = random.Random(0)

    def serve(group, rendezvous, x):
        with pytest.raises(GroupAbortedError):
            group.join(rendezvous)
            for _ in itertools.count():
                assert group.all_reduce(x.fill_(1)).tolist() == [2, 2]
        group.close()

    for _ in range(60):
        groups, buffers = new_groups(2), torch.ones(2, 2)
        serving = pool.map(serve, groups, [groups[0].open()] * 2, buffers)
        for group in chance.sample(groups, 2):
            time.sleep(chance.random() ** 3 * 0.02)
            threading.Thread(target=group.abort).start()
            group.abort()
        list(serving)
    assert all(communicator.freed for communicator in nccl.communicators)
    assert max(communicator.calls for communicator in nccl.communicators) > 1


@pytest.mark.parametrize(
    ("result", "kind", "sticky"),
    [(1, RuntimeError, True), (2, PeerLostError, False), (5, RuntimeError, False), (6, PeerLostError, False)],
)
def test_errors_tell_a_broken_device_from_a_lost_peer(nccl, pool, result, kind, sticky):
    (group,) = joined(pool, 1)
    nccl.failure = result
    with pytest.raises(kind, match="what went wrong") as caught:
        group.all_reduce(torch.ones(1))
    assert devices.is_sticky(caught.value) == sticky
    group.close()


def test_a_log_that_the_user_asked_for_is_left_alone():
    os.environ["NCCL_DEBUG"] = "WARN"
    new_groups(2)[0].open()
    assert (os.environ["NCCL_DEBUG"], "NCCL_DEBUG_FILE" in os.environ) == ("WARN", False)


def test_a_missing_library_is_a_clear_error(monkeypatch):
    def missing(name):
        raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr(ctypes, "CDLL", missing)
    with pytest.raises(ConfigError, match=r"libnccl\.so\.2.*CUDA wheel"):
        new_groups(2)
