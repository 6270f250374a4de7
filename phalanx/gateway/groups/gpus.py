"""Divides a machine's GPUs among its groups. Run as a program, it prints how many GPUs there are."""

import contextlib
import ctypes
import os

from phalanx.errors import ConfigError
from phalanx.host.processes import Child, bind_to_parent

VARIABLE = "CUDA_VISIBLE_DEVICES"


async def list_gpus(timeout_s: float) -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. A child asks the driver, which can hang, and takes memory once it is used."""
    with open(os.memfd_create("gpus"), "r+b") as answer:  # noqa: ASYNC230
        child = Child(__name__, [], [], stdout=answer)
        try:
            exit = await child.wait(timeout_s)
        finally:
            child.kill()
        if not child.succeeded:
            problem = exit or f"did not answer within {timeout_s:g} s"
            raise ConfigError(f"The process that counts the GPUs {problem}; run `phalanx doctor`, or use --device cpu.")
        answer.seek(0)
        count = int(answer.read())
    # The driver stops at the first entry that it does not know.
    names = os.environ[VARIABLE].split(",") if VARIABLE in os.environ else map(str, range(count))
    return [name.strip() for name in names][:count]


def divide_gpus(gpus: list[str], groups: int, shards_each: int) -> list[list[str]]:
    """A group's GPUs are neighbours, which have the fastest links. Any that are left are dealt out as spares."""
    spares = gpus[groups * shards_each :]
    return [gpus[index * shards_each : (index + 1) * shards_each] + spares[index::groups] for index in range(groups)]


def _count() -> int:
    count = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        library = ctypes.CDLL("libcuda.so.1")
        if not library.cuInit(0):
            library.cuDeviceGetCount(ctypes.byref(count))
    return count.value


if __name__ == "__main__":
    bind_to_parent()
    print(_count())
