import functools

import pytest
import torch

from phalanx.kernels.cpu import _native
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.reference import ReferenceOps
from tests.kernels.cpu.arm.emulated import EmulatedOps, start_driver


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def arm_driver(tmp_path_factory, worker_id):
    own = tmp_path_factory.getbasetemp()
    with start_driver(own if worker_id == "master" else own.parent) as driver:
        yield driver


FASTEST, *OTHERS = _native.instruction_sets()
ARM = pytest.param("neon-in-qemu", marks=pytest.mark.large)


@pytest.fixture(params=[FASTEST, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS), ARM])
def new_ops(request):
    """Takes a type and a number of threads."""
    if request.param == "neon-in-qemu":
        return functools.partial(EmulatedOps, request.getfixturevalue("arm_driver"), "neon")
    return functools.partial(CpuOps, instruction_set=request.param)


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])
def ops(request, new_ops):
    return new_ops(request.param, 3)


@pytest.fixture(
    params=[
        (torch.bfloat16, False),
        (torch.float16, False),
        (torch.float32, False),
        (torch.bfloat16, True),
        (torch.float32, True),
    ],
    ids=["bf16", "fp16", "fp32", "bf16-e4m3", "fp32-e4m3"],
)
def cached_ops(request, new_ops):
    """With each type of cache."""
    dtype, fp8_cache = request.param
    return new_ops(dtype, 3, fp8_cache=fp8_cache)


@pytest.fixture
def float_ops(new_ops):
    """For the ops that touch neither weights nor the cache."""
    return new_ops(torch.float32, 3)


@pytest.fixture
def rounds_inputs(ops):
    return (ops.instruction_set, ops.dtype) == ("avx512-bf16", torch.bfloat16)


@pytest.fixture
def reference():
    return ReferenceOps(torch.device("cpu"), torch.float32)
