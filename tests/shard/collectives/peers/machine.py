"""A machine of eight emulated GPUs, whose ranks are threads. It takes a process in which no real driver was sought."""

import ctypes
import enum
import os
import shutil
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from phalanx.kernels.cuda.compiler import SOURCE_DIR, SOURCES, language_options
from phalanx.kernels.cuda.driver import Context
from phalanx.kernels.cuda.peers import launches
from phalanx.shard.collectives import libnccl
from tests.kernels.cuda.emulator import build as emulator
from tests.shard.collectives.fake_nccl import FakeNccl

GPUS, DTYPE = 8, torch.bfloat16
Fault = enum.IntEnum(
    "Fault", "NO_PEER_ACCESS NO_MEMORY NO_IMPORT LOST_WRITES NO_DESCRIPTORS NO_EXPORT NO_READ_ONLY STUCK"
)


def load_driver(folder, kernels=("one_shot_reduce", "one_shot_gather")):
    unit = folder / "kernels.cpp"
    with unit.open("w") as text:
        print(f'#include "{emulator.HERE / "device.h"}"', file=text)
        for name in kernels:
            print(f'#include "{SOURCE_DIR / SOURCES[name]}"', file=text)
            print(f'extern "C" void launch_{name}(unsigned blocks, unsigned threads, void** given) {{', file=text)
            print(f"run_grid([](void** p) {{ unpack({name}, p); }}, {{blocks, 1, 1}}, threads, given); }}", file=text)
    # A misaligned vector is a fault on a GPU.
    checks = "-fsanitize=alignment,signed-integer-overflow", "-fno-sanitize-recover=all"
    options = *checks, "-Wl,-Bsymbolic", "-fno-gnu-unique", f"-I{SOURCE_DIR}", *language_options(DTYPE)
    sources = unit, emulator.HERE / "threads.cpp"
    subprocess.run([*emulator.COMPILE, *options, *sources, "-o", folder / "kernels.so"], check=True)
    source, path = Path(__file__).with_name("libcuda.cpp"), folder / emulator.DRIVER
    subprocess.run([*emulator.COMPILE, f"-Wl,-soname,{emulator.DRIVER}", source, "-o", path], check=True)
    driver = ctypes.CDLL(path)
    for gpu in range(GPUS):
        # The emulator runs one grid at a time, so each GPU gets a copy.
        copy = ctypes.CDLL(shutil.copy(folder / "kernels.so", folder / f"gpu-{gpu}.so"))
        (ctypes.c_void_p * GPUS).in_dll(driver, "emulators")[gpu] = copy._handle
    return driver


class Machine:
    """A launch returns when its kernel ends. A graph replays the one-shot kernels, and only counts NCCL's calls."""

    def __init__(self, driver, monkeypatch):
        self.nccl, self.launches, self.graphs = FakeNccl(), 0, set()
        self.faults = (ctypes.c_int * GPUS).in_dll(driver, "faults")
        self.faults[:] = [0] * GPUS
        self.held = ctypes.c_int.in_dll(driver, "held")
        self.milliseconds = None
        """If set, takes a rank and a candidate. A replay then only advances the rank's clock."""
        self._thread = thread = threading.local()
        launch = Context.launch

        def launch_or_record(*arguments):
            if graph := getattr(thread, "capture", None):
                graph.kernels.append(lambda: launch(*arguments))
            else:
                self.launches += 1
                launch(*arguments)

        def set_device(device):
            thread.rank, thread.clock = device.index, 0.0

        stream = SimpleNamespace(cuda_stream=1, query=lambda: True, synchronize=lambda: None)
        for name, value in {
            "set_device": set_device,
            "current_stream": lambda device: stream,
            "get_device_properties": lambda index: SimpleNamespace(major=9, minor=0),
            "CUDAGraph": lambda: Graph(self, thread),
            "Event": lambda enable_timing: Event(thread),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(Context, "launch", launch_or_record)
        monkeypatch.setattr(launches, "build_cubin", lambda *_: b"\x7fELF")
        libnccl.load.cache_clear()
        with mock.patch.object(ctypes, "CDLL", lambda name: self.nccl):
            libnccl.load()
        monkeypatch.setattr(os, "environ", {})
        libnccl.capture_log.cache_clear()
        libnccl.capture_log()

    @property
    def rank(self):
        """That of the calling thread."""
        return self._thread.rank


class Graph:
    def __init__(self, machine, thread):
        self.kernels, self._machine, self._thread, self._rank = [], machine, thread, thread.rank
        machine.graphs.add(self)

    def capture_begin(self, capture_error_mode):
        self._thread.capture = self
        self._machine.nccl.of(self._rank).capture = []

    def capture_end(self):
        self._thread.capture = self._machine.nccl.of(self._rank).capture = None

    def replay(self):
        if self._machine.milliseconds:
            self._thread.clock += self._machine.milliseconds(self._rank, "one-shot" if self.kernels else "nccl")
        else:
            for kernel in self.kernels:
                kernel()

    def reset(self):
        self._machine.graphs.remove(self)
        self._machine.nccl.destroy_graphs(self._rank)


class Event:
    def __init__(self, thread):
        self._thread = thread

    def record(self):
        self.time = self._thread.clock

    def elapsed_time(self, end):
        return end.time - self.time
