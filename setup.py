"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("phalanx/kernels/cpu/csrc")
if not SOURCES.is_dir():
    raise SystemExit(f"{SOURCES} is missing. phalanx/kernels is a symbolic link: use a copy that keeps links.")
BLOCK_SIZE = runpy.run_path("phalanx/protos/__init__.py")["BLOCK_SIZE"]

setup(
    ext_modules=[
        Extension(
            "phalanx.kernels.cpu._native",
            sources=sorted(map(str, SOURCES.rglob("*.cpp"))),
            depends=sorted(map(str, SOURCES.rglob("*.h"))),
            # Left to fuse multiplies and adds, a compiler rounds one expression differently in different loops.
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("PHALANX_BLOCK_SIZE", str(BLOCK_SIZE))],
            py_limited_api=True,
            # A GPU host needs no compiler, and a CPU shard without the extension falls back with a warning.
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
