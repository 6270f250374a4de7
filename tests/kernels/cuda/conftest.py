import os
from pathlib import Path

import pytest
import torch


@pytest.fixture
def make_ops(monkeypatch):
    """Builds CudaOps for a dtype: on the GPU, or on the emulator in the process that test_emulated.py starts."""
    if folder := os.environ.get("PHALANX_TEST_EMULATOR"):
        from tests.kernels.cuda.emulator.gpu import EmulatedGpu

        return EmulatedGpu(Path(folder), monkeypatch).make_ops
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU; test_emulated.py runs this test on the host")
    from phalanx.kernels.cuda.ops import CudaOps

    def make(dtype, deterministic=False, avoided=(), fp8_cache=False, architecture=0):
        """The emulator acts as `architecture`. A GPU must be that or later."""
        if torch.cuda.get_device_capability() < divmod(architecture, 10):
            pytest.skip(f"needs sm_{architecture} or later")
        if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
            pytest.skip("bfloat16 needs sm_80 or later")
        return CudaOps(torch.device("cuda", 0), dtype, deterministic, avoided, fp8_cache)

    return make


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
