"""Compiles the .cu files with NVRTC, which needs neither the CUDA toolkit nor a GPU."""

from pathlib import Path
from typing import Any

import torch

from phalanx.kernels.cuda import cache
from phalanx.kernels.tuned import KernelsUnavailable
from phalanx.protos import BLOCK_SIZE

SOURCE_DIR = Path(__file__).parent

_COMMON_SOURCES = {
    "embed": "embed.cu",
    "add_norm": "norm.cu",
    "add_layer_norm": "layer_norm.cu",
    "norm_heads": "head_norm.cu",
    "rope_store": "rope.cu",
    "copy_kv": "copy.cu",
    "silu_gate": "activation.cu",
    "gelu": "gelu.cu",
    "sample": "sample.cu",
    "gelu_gate": "gelu_gate.cu",
    "clamped_gate": "clamped_gate.cu",
    "head_squares": "head_squares.cu",
    "norm_across": "norm_across.cu",
    "route": "route.cu",
    "mix_experts": "mix.cu",
}

LAZY_SOURCES = {
    path.stem: file
    for path in sorted(SOURCE_DIR.rglob("*.cu"))
    if (file := str(path.relative_to(SOURCE_DIR))) not in _COMMON_SOURCES.values()
}
"""Every other file holds a kernel of its own name, which only some models use.

They compile on first use, so other models neither wait nor lose graphs if one fails.
"""

SOURCES = _COMMON_SOURCES | LAZY_SOURCES
"""Each kernel's name, and its file."""

_SCALARS = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}


class CompileError(KernelsUnavailable):
    """NVRTC works, and refuses one file."""


def language_options(dtype: torch.dtype) -> list[str]:
    """What any C++ compiler needs to be told to read the sources."""
    if dtype not in _SCALARS:
        raise KernelsUnavailable(f"The CUDA kernels take float16, bfloat16 or float32, and not {dtype}.")
    return ["-std=c++17", f"-DSCALAR={_SCALARS[dtype]}", f"-DBLOCK_SIZE={BLOCK_SIZE}"]


def build_cubin(source: Path, dtype: torch.dtype, architecture: int) -> bytes:
    """Machine code for one architecture (86 is sm_86), from the cache if it is there.

    A cubin, because a driver older than NVRTC refuses its PTX. No fast math, because sampling counts on IEEE
    division and infinities.
    """
    options = [*language_options(dtype), f"--gpu-architecture=sm_{architecture}"]
    text = source.read_bytes()
    paths = [path for folder in (SOURCE_DIR, source.parent) for path in sorted(folder.glob("*.cuh"))]
    headers = {path.name.encode(): path.read_bytes() for path in paths}
    try:
        # Imported late, so that missing bindings are explained like any other lack.
        from cuda.bindings import nvrtc

        version = _checked(nvrtc.nvrtcVersion())
    except (ImportError, RuntimeError, OSError) as error:
        raise KernelsUnavailable(f"NVRTC could not be loaded; torch's CUDA wheel should bring it: {error}") from error

    key = repr((text, headers, options, version))
    cubin = cache.read(key)
    if cubin is None:
        cubin = _compile(nvrtc, source.name, text, headers, options)
        cache.write(key, cubin)
    return cubin


def _compile(nvrtc: Any, name: str, text: bytes, headers: dict[bytes, bytes], options: list[str]) -> bytes:
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(text, name.encode(), len(headers), list(headers.values()), list(headers))
    )

    def fetch(get_size: Any, get: Any) -> bytes:
        (size,) = _checked(get_size(program))
        buffer = bytearray(size)
        _checked(get(program, buffer))
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != 0:
            log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0\n").decode(errors="replace")
            raise CompileError(f"NVRTC could not compile {name} with {' '.join(options)}: {status.name}\n{log}")
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != 0:
        raise KernelsUnavailable(f"NVRTC failed with {result[0].name}.")
    return result[1:]
