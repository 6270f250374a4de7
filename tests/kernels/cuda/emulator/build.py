"""Builds the stand-in driver and the .cu files for the host, with g++."""

import subprocess
from pathlib import Path
from unittest import mock

import torch

from phalanx.kernels.cuda.compiler import SOURCE_DIR, SOURCES, build_cubin, language_options

HERE = Path(__file__).parent
DRIVER = "libcuda.so.1"
ARCHITECTURE = 86
DTYPES = [torch.float16, torch.bfloat16, torch.float32]

# Threads switch stacks behind AddressSanitizer's back, so it checks only the heap and shared memory. The undefined
# behaviour checks catch a misaligned vector, which is a fault on a GPU, and a 32-bit offset that overflows.
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "--param=asan-stack=0"]
COMPILE = ["g++", "-shared", "-fPIC", "-O1", "-g1", "-fno-strict-aliasing", "-fcf-protection=none"]


def kernels_path(folder, dtype):
    return folder / f"kernels-{dtype}.so"


def build(folder):
    sources = [HERE / "libcuda.cpp", HERE / "threads.cpp"]
    subprocess.run([*COMPILE, "-std=c++17", f"-Wl,-soname,{DRIVER}", *sources, "-o", folder / DRIVER], check=True)
    unit = folder / "kernels.cpp"
    with unit.open("w") as text:
        print(f'#include "{HERE / "device.h"}"', file=text)
        for name, file in SOURCES.items():
            print(f'#include "{SOURCE_DIR / file}"', file=text)
            print(f'extern "C" void enter_{name}(void** parameters) {{ unpack({name}, parameters); }}', file=text)
    for dtype in DTYPES:
        options = [*SANITIZERS, f"-I{SOURCE_DIR}", *language_options(dtype)]
        subprocess.run([*COMPILE, *options, unit, folder / DRIVER, "-o", kernels_path(folder, dtype)], check=True)


def fill_kernel_cache():
    """Under AddressSanitizer NVRTC cannot find its own builtins, so the emulated process must not need to compile.

    The stand-in driver reads only a cubin's first four bytes. test_compiler.py checks what NVRTC makes of each file.
    """
    with mock.patch("phalanx.kernels.cuda.compiler._compile", return_value=b"\x7fELF"):
        for dtype in DTYPES:
            for file in SOURCES.values():
                build_cubin(SOURCE_DIR / file, dtype, ARCHITECTURE)


def sanitizer_environment():
    """AddressSanitizer must be a process's first library, and finds the C++ runtime only if that is loaded too."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0"}
