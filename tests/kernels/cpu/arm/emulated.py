"""The CPU ops with their kernels compiled for 64-bit Arm, and run under qemu."""

import fcntl
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from phalanx.kernels.cpu import ops as cpu_ops
from phalanx.kernels.cpu.memory import round_up
from phalanx.kernels.low_rank import LowRankBank
from phalanx.kernels.ops import KVLayers
from phalanx.protos import BLOCK_SIZE

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
SOURCES = Path(cpu_ops.__file__).parent / "csrc"


def start_driver(folder):
    """The processes of one test run share a build in `folder`."""
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.skip(f"needs {COMPILER} and {EMULATOR}")
    sources = [Path(__file__).with_name("driver.cpp"), SOURCES / "pool.cpp", *SOURCES.glob("sets/*.cpp")]
    flags = ["-std=c++17", "-O3", "-ffp-contract=off", "-pthread", "-static", f"-DPHALANX_BLOCK_SIZE={BLOCK_SIZE}"]
    with (folder / "driver.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "driver").exists():
            subprocess.run([COMPILER, *flags, f"-I{SOURCES}", *sources, "-o", folder / "driver"], check=True)
    command = [EMULATOR, "-cpu", "neoverse-n1", folder / "driver"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _is_bank(argument, bank):
    return getattr(argument, "dtype", None) == torch.int64 and argument[0] == bank.data.data_ptr()


class EmulatedOps(cpu_ops.CpuOps):
    def __init__(self, driver, instruction_set, dtype, threads, fp8_cache=False):
        super().__init__(dtype, 1, instruction_set="portable", fp8_cache=fp8_cache)
        self.instruction_set = instruction_set
        self._driver, self._threads = driver, threads
        self.stream.call = self._call

    def capture(self, forward):
        pytest.skip("Replays do not cross into the emulator.")

    def _call(self, kernel, *arguments, holding=None):
        """Sends the arguments with all the memory that they lie in, and takes that memory back."""
        memory, starts, pointers = bytearray(round_up(8 * len(arguments), 64)), {}, []

        def point(word, tensor):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in starts:
                whole = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                starts[storage.data_ptr()] = len(memory), whole
                memory.extend(whole.tobytes() + bytes(-len(whole) % 64))
            offset = starts[storage.data_ptr()][0] + tensor.storage_offset() * tensor.element_size()
            struct.pack_into("q", memory, word, offset)
            pointers.append(word)
            return offset

        for i, argument in enumerate(arguments):
            if isinstance(holding, LowRankBank) and _is_bank(argument, holding):
                table = point(8 * i, argument.clone())
                for index, part in enumerate((holding.data, holding.places, holding.scales)):
                    point(table + 8 * index, part)
            elif hasattr(holding, "addresses") and argument is holding.addresses:
                table = point(8 * i, argument.clone())
                if isinstance(holding, KVLayers):
                    parts = [part for cache in holding.caches for part in (cache.keys, cache.values)]
                else:
                    parts = [part for w in holding.weights for part in (w.data, w.bias, getattr(w, "sources", None))]
                for index, part in enumerate(parts):
                    if part is not None:
                        point(table + 8 * index, part)
            elif isinstance(argument, torch.Tensor):
                point(8 * i, argument)
            else:
                struct.pack_into("f" if isinstance(argument, float) else "q", memory, 8 * i, argument or 0)
        dtype = str(self.dtype).removeprefix("torch.")
        line = f"{self.instruction_set} {dtype} {kernel} {self._threads} {len(pointers)} {len(memory)}\n"
        self._driver.stdin.write(line.encode() + np.array(pointers, np.int64).tobytes() + memory)
        self._driver.stdin.flush()
        after = self._driver.stdout.read(len(memory))
        assert len(after) == len(memory), f"The driver ended with {self._driver.wait()} in {kernel}."
        for start, whole in starts.values():
            whole[:] = np.frombuffer(after, np.uint8, len(whole), start)
