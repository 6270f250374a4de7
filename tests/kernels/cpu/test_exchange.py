import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from phalanx.kernels.cpu.exchange import Exchange
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.cpu.stream import Aborted


@pytest.fixture
def buffer():
    """Big enough for three ranks."""
    fd = os.memfd_create("exchange-test")
    os.ftruncate(fd, Exchange.buffer_bytes(3))
    yield fd
    os.close(fd)


@pytest.fixture
def ops():
    return CpuOps(torch.float32, 1)


def test_three_processes_agree(buffer, pytestconfig):
    command = [sys.executable, "-m", "tests.kernels.cpu.exchange_rank", str(buffer)]
    ranks = [
        subprocess.Popen([*command, str(rank), "3"], pass_fds=[buffer], cwd=pytestconfig.rootpath) for rank in range(3)
    ]
    try:
        # A rank that fails leaves the others waiting for it.
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.02)
        assert codes == [0, 0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def test_abort_ends_a_replay_that_waits_for_an_absent_peer(ops, buffer):
    exchange, x, later = Exchange(ops, buffer, 0, 2), torch.ones(1, 4), torch.zeros(1, 4)

    def forward():
        exchange.all_reduce(x)
        return ops.add_norm(x, later, torch.ones(4), 1e-5)

    replay = ops.capture(forward)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(replay)
        try:
            while not exchange.entered:
                time.sleep(0.001)
            with pytest.raises(TimeoutError):
                waiting.result(0.05)
        finally:
            exchange.abort()
        assert isinstance(waiting.exception(), Aborted)
    assert not later.any()
    for call in (replay, lambda: exchange.gather(x, [4, 4]), lambda: exchange.broadcast(x.int())):
        with pytest.raises(Aborted):
            call()
    assert exchange.entered == 1


def test_abort_is_local(ops, buffer):
    aborted, peer = Exchange(ops, buffer, 0, 2), Exchange(ops, buffer, 1, 2)
    aborted.abort()
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(peer.all_reduce, torch.ones(1))
        try:
            with pytest.raises(TimeoutError):
                waiting.result(0.05)
        finally:
            peer.abort()


def test_a_lone_rank_only_counts_and_checks_for_an_abort(ops):
    exchange, x = Exchange(ops, -1, 0, 1), torch.ones(2, 3)
    exchange.all_reduce(x)
    exchange.broadcast(x.int())
    assert exchange.gather(x, [3]) is x
    assert (x == 1).all()
    assert exchange.entered == 3
    exchange.abort()
    with pytest.raises(Aborted):
        exchange.all_reduce(x)


def test_the_buffer_is_unmapped_with_the_exchange_and_its_captures(ops, buffer):
    def mappings():
        return Path("/proc/self/maps").read_text().count(f" {os.fstat(buffer).st_ino} ")

    exchanges = [Exchange(ops, buffer, 0, 2)]
    replay = ops.capture(lambda: exchanges.pop().gather(torch.ones(1, 1), [1, 1]))
    assert mappings() == 1
    del replay
    assert mappings() == 0


def test_bad_arguments(ops, buffer):
    exchange = Exchange(ops, buffer, 1, 2)
    for message, call in [
        ("no rank 2", lambda: Exchange(ops, buffer, 2, 2)),
        ("need a buffer", lambda: Exchange(ops, buffer, 0, 4)),
        ("float32", lambda: exchange.all_reduce(torch.ones(2).half())),
        ("int32", lambda: exchange.broadcast(torch.arange(2))),
        ("needs a width", lambda: exchange.gather(torch.ones(1, 2), [2])),
        ("must give 3 columns", lambda: exchange.gather(torch.ones(1, 2), [2, 3])),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
