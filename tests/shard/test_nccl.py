"""NcclGroup's own logic, with Gloo standing in for NCCL. This says nothing about NCCL itself."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from phalanx.shard.collectives.group import GroupAbortedError
from phalanx.shard.collectives.nccl import NcclGroup

PEERS = ["127.0.0.1:1", "127.0.0.1:2"]


class StandIn:
    @staticmethod
    def Options():
        return SimpleNamespace(config=SimpleNamespace(blocking=1))

    def __init__(self, store, rank, size, options):
        assert options.config.blocking == 0
        self.aborted_on = []
        gloo = distributed.ProcessGroupGloo._Options()
        gloo._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        backend = distributed.ProcessGroupGloo(store, rank, size, gloo)
        self.allreduce, self.allgather, self.broadcast = backend.allreduce, backend.allgather, backend.broadcast

    def eager_connect_single_device(self, device):
        pass

    def abort(self):
        self.aborted_on.append(threading.current_thread())


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setattr(distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(distributed, "ProcessGroupNCCL", StandIn, raising=False)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr("phalanx.shard.collectives.nccl.os", SimpleNamespace(environ=(environ := {})))
    return environ


def test_two_epochs_in_one_process(stand_in):
    def run(group, rendezvous):
        group.join(rendezvous)
        mine = torch.full((1, 2 - group.rank), group.rank + 1.0)
        gathered = group.gather(mine, [2, 1])
        results = group.all_reduce(torch.tensor([group.rank + 1.0])), group.broadcast(torch.tensor([7 + group.rank]))
        return gathered.tolist(), [result.item() for result in results]

    for _ in range(2):
        groups = [NcclGroup(torch.device("cpu"), rank, PEERS) for rank in range(2)]
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(run, groups, [groups[0].open()] * 2)
        assert first == ([[1, 1, 2]], [3, 7])
        assert second[1] == [3, 7]
        for group in groups:
            backend = group._backend
            group.abort()
            with pytest.raises(GroupAbortedError):
                group.all_reduce(torch.ones(1))
            group.close()
            (thread,) = backend.aborted_on
            assert thread is not threading.current_thread()
    assert (stand_in["NCCL_SOCKET_IFNAME"], stand_in["TORCH_NCCL_ASYNC_ERROR_HANDLING"]) == ("lo", "0")
