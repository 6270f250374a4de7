"""Triton compiles an encoder's attention for each architecture, with no GPU and no driver."""

import pytest
import torch

from tests.kernels.cuda.compiling import SHARED_MEMORY_KIB, compile_only
from tests.kernels.cuda.machine_code import usage

pytestmark = pytest.mark.slow
encoder = pytest.importorskip("phalanx.kernels.cuda.attention.encoder")
triton_bugs = pytest.importorskip("phalanx.kernels.cuda.triton_bugs")

OTHERS = [
    *((architecture, torch.float16, 64) for architecture in (75, 80, 100, 120)),
    *((86, torch.bfloat16, size) for size in (26, 128, 256)),
    (90, torch.float32, 32),
    (75, torch.float32, 128),
]


@pytest.mark.parametrize(
    ("architecture", "dtype", "size"),
    [(90, torch.bfloat16, 64), *(pytest.param(*case, marks=pytest.mark.large) for case in OTHERS)],
)
def test_one_kernel_fits_and_serves_every_batch(monkeypatch, architecture, dtype, size):
    kernels, starts = compile_only(monkeypatch, architecture), torch.zeros(20, dtype=torch.int32)
    for tokens, bounds in ((1, starts[:2]), (160, starts[3:])):
        encoder.encoder_attention(torch.zeros(tokens, 3 * 12 * size, dtype=dtype), bounds, 12, tokens, architecture)
    (kernel,) = kernels.values()
    assert kernel.metadata.shared <= SHARED_MEMORY_KIB[architecture] << 10
    assert usage(kernel.asm["cubin"])["STACK"] == 0
    assert not (triton_bugs.overwrites_operands(architecture) and "wgmma." in kernel.asm["ptx"])
