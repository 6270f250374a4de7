"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import os
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("phalanx/kernels/cpu/csrc")
if not SOURCES.is_dir():
    raise SystemExit(f"{SOURCES} is missing. phalanx/kernels is a symbolic link: use a copy that keeps links.")
BLOCK_SIZE = runpy.run_path("phalanx/protos/__init__.py")["BLOCK_SIZE"]


class BuildInParallel(build_ext):
    """setuptools compiles an extension's files one by one, and each instruction set's file takes many seconds."""

    def build_extensions(self) -> None:
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_files([source], **options)[0], sources))

        self.compiler.compile = compile_each
        super().build_extensions()


setup(
    cmdclass={"build_ext": BuildInParallel},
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
