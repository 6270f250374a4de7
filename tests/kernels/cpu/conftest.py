import pytest
import torch

from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.reference import ReferenceOps


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[False, True], ids=["best", "portable"])
def portable(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])
def ops(request, portable):
    return CpuOps(request.param, 3, portable=portable)


@pytest.fixture
def float_ops(portable):
    """For the ops that touch neither weights nor the cache."""
    return CpuOps(torch.float32, 3, portable=portable)


@pytest.fixture
def reference():
    return ReferenceOps(torch.device("cpu"), torch.float32)
