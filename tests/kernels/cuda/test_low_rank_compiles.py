"""Every candidate for LoRA adapters compiles, fits its GPU, and moves its outputs in wide words."""

import pytest
import torch

from phalanx.kernels.low_rank import LowRankShape, LowRankTerm, new_banks
from phalanx.kernels.reference import ReferenceOps
from tests.kernels.cuda.compiling import compile_only
from tests.kernels.cuda.test_mixer_candidates_compile import assert_all_fit, swept

low_rank = pytest.importorskip("phalanx.kernels.cuda.products.low_rank")


@pytest.mark.parametrize(
    ("architecture", "dtype", "count"),
    [
        pytest.param(90, torch.bfloat16, 1, marks=pytest.mark.slow),
        *swept((80, torch.bfloat16, 3), (90, torch.bfloat16, 3), (100, torch.bfloat16, 2)),
        *swept((75, torch.float16, 1), (90, torch.float32, 1)),
    ],
)
def test_candidates_compile(monkeypatch, architecture, dtype, count):
    kernels, ops = compile_only(monkeypatch, architecture), ReferenceOps(torch.device("cpu"), dtype)
    banks, _ = new_banks([LowRankShape(4096, (4096, 1024, 1024))] * 2, 2, 16, ops.low_rank_memory)
    for candidate in low_rank.offer(dtype, architecture, False)[:count]:
        for bank, tokens in zip(banks, (1, 300), strict=True):
            term = LowRankTerm(bank, torch.zeros(tokens, dtype=torch.int32))
            candidate.run(torch.empty(tokens, 4096, dtype=dtype), term, torch.empty(tokens, 6144, dtype=dtype))
    # Neither the batch nor a bank's place in memory needs code of its own.
    assert len(kernels) == 2 * count
    assert_all_fit(kernels, architecture)
    assert all("st.global.v4" in kernel.asm["ptx"] for kernel in kernels.values() if kernel.name == "expand")
