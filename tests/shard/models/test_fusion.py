"""A model has the same bits with fused ops, whose ranks share their activations, as with separate ops."""

import functools

import pytest
import torch

from phalanx.kernels.cpu import exchange
from phalanx.kernels.cpu.fused import CpuFusion
from phalanx.kernels.cpu.ops import CpuOps
from tests.models import save_tiny_llama
from tests.shard.models.test_shard_counts import results


@pytest.mark.slow
def test_fusion_changes_no_bit(tmp_path, monkeypatch):
    save_tiny_llama(tmp_path, intermediate_size=192)
    gate, gated = CpuFusion.gate, set()
    monkeypatch.setattr(CpuFusion, "gate", lambda fusion, x, *rest: [gated.add(len(x)), gate(fusion, x, *rest)])

    def run(size, avoided=()):
        gated.clear()
        return results(tmp_path, size, new_ops=functools.partial(CpuOps, torch.bfloat16, 1, avoided=avoided))

    expected = run(2, ["fusion"])
    assert not gated
    for size in (1, 2):
        assert run(size) == expected and max(gated) == 27
    # Only small steps fit these boards.
    monkeypatch.setattr(exchange, "_BOARD_BYTES", 8192)
    assert run(2) == expected and 0 < max(gated) < 27
