"""The real library with one rank, which any card allows. It shows a fault in the binding that a fallback would hide."""

import threading

import pytest
import torch

from phalanx.shard.collectives.group import GroupAbortedError
from phalanx.shard.collectives.nccl import NcclGroup

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


@pytest.mark.parametrize("deterministic", [False, True])
def test_collectives_are_captured_and_a_communicator_follows_an_aborted_one(deterministic):
    device = torch.device("cuda", 0)
    for dtype in (torch.float16, torch.float32):
        group = NcclGroup(device, 0, ["127.0.0.1:1"], deterministic)
        group.join(group.open())
        assert group.broadcast(torch.arange(5, dtype=torch.int32, device=device)).tolist() == [0, 1, 2, 3, 4]
        x = torch.ones(2, 3, dtype=dtype, device=device)
        assert group.gather(group.all_reduce(x * 2), [3]).tolist() == [[2] * 3] * 2
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            result = group.gather(group.all_reduce(x * 2), [3])
        x.fill_(4)
        group.replay(graph.replay)
        assert result.tolist() == [[8] * 3] * 2
        group.abort()
        graph.reset()
        group.close()


def test_an_abort_ends_a_join_that_no_peer_comes_to():
    group = NcclGroup(torch.device("cuda", 0), 0, ["127.0.0.1:1"] * 2)
    rendezvous = group.open()
    threading.Timer(3, group.abort).start()
    with pytest.raises(GroupAbortedError):
        group.join(rendezvous)
    group.close()
    assert torch.ones(1, device="cuda").item() == 1
