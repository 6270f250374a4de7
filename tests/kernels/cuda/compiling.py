"""Makes Triton compile for any architecture, with no GPU and no driver."""

import re
from collections import defaultdict
from types import SimpleNamespace

import pytest

from tests.kernels.cuda.machine_code import dump

SHARED_MEMORY_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}


def compile_only(monkeypatch, architecture):
    """Every kernel that Triton's own dispatch picks from now on, by its hash. None of them is launched."""
    triton = pytest.importorskip("triton")
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    kernels, seen = {}, set()

    def run(function, *arguments, warmup, launch=triton.JITFunction.run, **options):
        if id(function) not in seen:
            seen.add(id(function))
            monkeypatch.setattr(function, "device_caches", defaultdict(function.create_binder))
        kernel = launch(function, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    monkeypatch.setattr(triton.JITFunction, "run", run)
    return kernels


def main_loop(cubin):
    """The opcodes between the longest backward branch and its target."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\S+)(.*?);", dump(cubin, "-sass"))
    branches = [(re.findall(r"0x\w+", rest)[-1], at) for at, opcode, rest in lines if opcode in ("BRA", "BRA.U")]
    jumps = [(int(target, 16), int(at, 16)) for target, at in branches]
    start, stop = max(jumps, key=lambda jump: jump[1] - jump[0])
    return [opcode for at, opcode, _ in lines if start <= int(at, 16) <= stop]


def constant(kernel, name):
    return kernel.src.constants[(kernel.src.fn.arg_names.index(name),)]
