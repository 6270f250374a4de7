"""The driver's virtual memory API: GPU memory that processes share by file descriptor.

An allocation is freed when its last mapping, handle and descriptor are gone, in whichever process. `what` names the
memory in an error. Every call needs the GPU's context to be current.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver

from phalanx.kernels.cuda.driver import checked

_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def can_share(index: int) -> bool:
    (device,) = checked(f"Finding GPU {index}", driver.cuDeviceGet(index))
    needed = (
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
    )
    return all(checked("Asking what the GPU can do", driver.cuDeviceGetAttribute(each, device))[0] for each in needed)


def granularity(index: int) -> int:
    """Every size and address must be a multiple of this."""
    least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return int(checked("Asking for the page size", driver.cuMemGetAllocationGranularity(_shareable(index), least))[0])


@contextlib.contextmanager
def created(what: str, index: int, size: int) -> Iterator[Any]:
    """The handle of new memory, which is not cleared. A mapping or a descriptor outlasts the handle."""
    (handle,) = checked(f"Allocating {what}", driver.cuMemCreate(size, _shareable(index), 0))
    try:
        yield handle
    finally:
        checked(f"Releasing {what}", driver.cuMemRelease(handle))


@contextlib.contextmanager
def imported(what: str, descriptor: int) -> Iterator[Any]:
    """The caller keeps the descriptor."""
    (handle,) = checked(f"Importing {what}", driver.cuMemImportFromShareableHandle(descriptor, _DESCRIPTOR))
    try:
        yield handle
    finally:
        checked(f"Releasing {what}", driver.cuMemRelease(handle))


def export(what: str, handle: Any) -> int:
    """A descriptor that the caller must close."""
    descriptor = int(checked(f"Exporting {what}", driver.cuMemExportToShareableHandle(handle, _DESCRIPTOR, 0))[0])
    # A child that inherited it would keep the memory taken.
    os.set_inheritable(descriptor, False)
    return descriptor


@contextlib.contextmanager
def reserved(size: int) -> Iterator[int]:
    """The start of a range of addresses, with no memory behind them."""
    address = int(checked("Reserving addresses", driver.cuMemAddressReserve(size, 0, 0, 0))[0])
    try:
        yield address
    finally:
        checked("Freeing addresses", driver.cuMemAddressFree(address, size))


@contextlib.contextmanager
def mapped(what: str, index: int, handle: Any, address: int, size: int, is_writable: bool = True) -> Iterator[None]:
    """Maps a whole allocation for GPU `index`. Leaving may not wait for the kernels that use it, which then fault."""
    checked(f"Mapping {what}", driver.cuMemMap(address, size, 0, handle, 0))
    try:
        access, flags = driver.CUmemAccessDesc(), driver.CUmemAccess_flags
        access.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if is_writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        _locate(access.location, index)
        checked(f"Opening {what}", driver.cuMemSetAccess(address, size, [access], 1))
        yield
    finally:
        checked(f"Unmapping {what}", driver.cuMemUnmap(address, size))


def _shareable(index: int) -> Any:
    wanted = driver.CUmemAllocationProp()
    wanted.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    wanted.requestedHandleTypes = _DESCRIPTOR
    _locate(wanted.location, index)
    return wanted


def _locate(location: Any, index: int) -> None:
    location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index
