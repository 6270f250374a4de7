"""One emulated GPU, whose tensors are CPU tensors. It takes a process in which no real driver was sought."""

import ctypes
from types import SimpleNamespace

import numpy as np
import torch

from phalanx.kernels.cuda import checksum
from tests.shard.collectives.peers.machine import GPUS, load_driver

DEVICE = torch.device("cuda", 0)


class StandInGpu:
    def __init__(self, folder, replace):
        driver, as_tensor = load_driver(folder, ["checksum"]), torch.as_tensor
        self.faults = (ctypes.c_int * GPUS).in_dll(driver, "faults")
        self.held = ctypes.c_int.in_dll(driver, "held")
        self.free_bytes, self.synchronizations = 80 << 30, 0

        def over_addresses(data, **options):
            """Like torch, it keeps the object alive as long as the storage, and refuses the read-only flag."""
            if not (interface := getattr(data, "__cuda_array_interface__", None)):
                return as_tensor(data, **options)
            assert options == {"device": DEVICE} and not interface["data"][1]
            return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=data)))

        def synchronize(device):
            self.synchronizations += 1

        replace(torch, "as_tensor", over_addresses)
        replace(torch.cuda, "synchronize", synchronize)
        replace(torch.cuda, "mem_get_info", lambda device: (self.free_bytes, 80 << 30))
        replace(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(major=9, minor=0))
        replace(checksum, "build_cubin", lambda *_: b"\x7fELF")
