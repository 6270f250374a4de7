"""The GPU's chunks on a stand-in driver. test_gpu_chunks.py runs these in a process of their own."""

import contextlib
import faulthandler
import gc
import os
import random
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from phalanx.kernels.cuda import checksum
from phalanx.shard.device import devices
from phalanx.shard.held import gpu_chunks, held_set
from phalanx.shard.held.chunks import CannotHoldError
from phalanx.shard.held.gpu_chunks import GpuChunks
from phalanx.shard.worker import memory, set_loader
from tests.shard.collectives.peers.machine import Fault
from tests.shard.held.gpu.stand_in import DEVICE, StandInGpu
from tests.shard.held.rig import FILES, HELD, LocalWorker, new_load

MIB = 1 << 20
PATTERN = random.Random(1).randbytes(MIB + 256)
WEIGHTS = torch.frombuffer(bytearray(PATTERN), dtype=torch.uint8)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        gpu = StandInGpu(tmp_path_factory.mktemp("driver"), patch.setattr)
        GpuChunks(DEVICE)
        yield gpu


@pytest.fixture(autouse=True)
def gpu(stand_in):
    """Every case must give back each handle, mapping, address range and descriptor."""
    before = stand_in.held.value, len(os.listdir("/proc/self/fd"))
    yield stand_in
    stand_in.faults[0], stand_in.free_bytes = 0, 80 << 30
    gc.collect()
    memory.release(DEVICE)
    assert (stand_in.held.value, len(os.listdir("/proc/self/fd"))) == before


def written():
    chunk = GpuChunks(DEVICE).allocate(len(WEIGHTS), 0)
    chunk.data[: len(WEIGHTS)] = WEIGHTS
    return chunk


def in_child(run):
    """The exit code of a fork that runs this."""
    if not (pid := os.fork()):
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            run()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_sealing_frees_the_unused_end_and_keeps_each_tensor_where_it_was():
    weight = (chunk := written()).data[: len(WEIGHTS)]
    assert len(chunk.data) > 250 * MIB
    with open(chunk.seal(len(WEIGHTS)), "rb") as file:
        assert len(chunk.data) == os.fstat(file.fileno()).st_size == 2 * MIB
        assert not os.get_inheritable(file.fileno())
    assert torch.equal(weight, WEIGHTS) and weight.data_ptr() == chunk.data.data_ptr()


def test_with_no_room_for_a_copy_a_chunk_is_sealed_whole(gpu):
    size, gpu.faults[0] = len((chunk := written()).data), Fault.NO_MEMORY
    os.close(chunk.seal(len(WEIGHTS)))
    assert len(chunk.data) == size and torch.equal(chunk.data[: len(WEIGHTS)], WEIGHTS)


def test_weights_outlive_their_creator_and_any_number_can_map_them():
    def create():
        socket.send_fds(theirs, [b"."], [written().seal(len(WEIGHTS))])
        os.kill(os.getpid(), signal.SIGKILL)

    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert in_child(create) == -signal.SIGKILL
        (fd,) = socket.recv_fds(ours, 1, 1, socket.MSG_DONTWAIT)[1]
    first, second = (GpuChunks(DEVICE).map(fd, 2 * MIB) for _ in range(2))
    os.close(fd)
    del first
    memory.release(DEVICE)
    assert torch.equal(second.data[: len(WEIGHTS)], WEIGHTS)
    assert second.checksum(0, len(PATTERN)) == checksum.checksum_on_host(PATTERN)


def test_a_stray_write_faults_in_the_writer_and_in_an_importer():
    assert in_child(lambda: written().data[:1].zero_()) == 1
    fd = (own := written()).seal(len(WEIGHTS))
    for chunk in own, GpuChunks(DEVICE).map(fd, len(own.data)):
        assert in_child(chunk.data[:1].zero_) == -signal.SIGSEGV
    os.close(fd)


def test_a_mapping_outlives_its_last_view_until_the_compute_thread_has_waited_for_the_gpu(gpu):
    os.close((chunk := written()).seal(len(WEIGHTS)))
    view = chunk.data[256:512].view(torch.bfloat16)[2:]
    del chunk
    memory.release(DEVICE)
    assert torch.equal(view.view(torch.uint8), WEIGHTS[260:512])
    held, synchronizations = gpu.held.value, gpu.synchronizations
    del view
    assert gpu.held.value == held
    memory.release(DEVICE)
    assert gpu.held.value < held and gpu.synchronizations > synchronizations


def test_the_checksum_finds_each_flipped_bit_and_swap_from_a_thread_that_has_no_gpu_yet():
    words, size = (chunk := written()).data[:512].view(torch.int64), 512
    with ThreadPoolExecutor(1) as thread:
        sums = [thread.submit(chunk.checksum, 0, size).result()]
    assert sums == [checksum.checksum_on_host(PATTERN[:size])]
    assert chunk.checksum(256, size) == checksum.checksum_on_host(PATTERN[256:size])
    for bit in range(64):
        chunk.data[8 * bit + bit // 8] ^= 1 << bit % 8
        sums.append(chunk.checksum(0, size))
    # Within a thread's load, between lanes, and between halves of one word.
    for view, places in (words, [0, 1]), (words, [2, 40]), (words.view(torch.int32), [6, 7]):
        view[places] = view[places[::-1]]
        sums.append(chunk.checksum(0, size))
    assert len(set(sums)) == len(sums)
    with pytest.raises(ValueError, match="not within a chunk"):
        chunk.checksum(0, len(chunk.data) + 256)


def test_a_checksum_behind_a_stuck_gpu_gives_up_and_the_next_one_is_right(gpu, monkeypatch):
    monkeypatch.setattr(checksum, "_MOST_POLLS", 3)
    chunk, gpu.faults[0] = written(), Fault.STUCK
    with pytest.raises(TimeoutError):
        chunk.checksum(0, 512)
    gpu.faults[0] = 0
    assert chunk.checksum(0, 256) == checksum.checksum_on_host(PATTERN[:256])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (Fault.NO_DESCRIPTORS, "cannot share memory by file descriptor"),
        (Fault.NO_EXPORT, "Exporting held weights failed with CUDA_ERROR_NOT_SUPPORTED"),
        (Fault.NO_IMPORT, "Importing held weights failed"),
        (Fault.NO_READ_ONLY, "Opening held weights failed"),
        (Fault.LOST_WRITES, "does not keep what was written"),
    ],
)
def test_a_driver_that_cannot_is_refused_before_the_first_weight(gpu, monkeypatch, fault, reason):
    if fault == Fault.NO_DESCRIPTORS:
        monkeypatch.setattr(gpu_chunks, "_open", gpu_chunks._open.__wrapped__)
    gpu.faults[0] = fault
    with pytest.raises(CannotHoldError, match=reason):
        GpuChunks(DEVICE).allocate(MIB, 0)


def test_a_wrong_checksum_kernel_is_refused(monkeypatch):
    monkeypatch.setattr(gpu_chunks, "checksum_on_host", lambda data: checksum.checksum_on_host(data[:-8]))
    with pytest.raises(CannotHoldError, match="differs from the host's"):
        written()


@pytest.mark.parametrize("fault", [Fault.NO_EXPORT, Fault.NO_IMPORT])
def test_a_refused_seal_leaves_the_tensors_usable(gpu, fault):
    chunk, gpu.faults[0] = written(), fault
    with pytest.raises(CannotHoldError):
        chunk.seal(len(WEIGHTS))
    assert torch.equal(chunk.data[: len(WEIGHTS)], WEIGHTS)


def test_memory_that_was_lost_or_has_another_size_is_refused(gpu):
    with contextlib.ExitStack() as closing:
        closing.callback(os.close, fd := written().seal(len(WEIGHTS)))
        with pytest.raises(CannotHoldError, match="Mapping held weights failed"):
            GpuChunks(DEVICE).map(fd, 4 * MIB)
        gpu.faults[0] = Fault.NO_IMPORT
        with pytest.raises(CannotHoldError, match="Importing held weights failed"):
            GpuChunks(DEVICE).map(fd, 2 * MIB)


def test_a_full_gpu_is_a_shortage_and_no_broken_device(gpu):
    gpu.faults[0] = Fault.NO_MEMORY
    with pytest.raises(torch.OutOfMemoryError) as raised:
        GpuChunks(DEVICE).allocate(MIB, MIB)
    assert not devices.is_sticky(raised.value)


def test_a_replacement_maps_the_slice_or_reads_it_again_or_says_why_it_is_not_held(gpu, tiny, key, monkeypatch):
    for module in held_set, set_loader:
        monkeypatch.setattr(module, "chunk_source", lambda device: GpuChunks(DEVICE))
    load, logits = new_load(tiny, key), []
    for fault, origin in (0, FILES), (0, HELD), (Fault.NO_IMPORT, FILES), (0, FILES), (0, HELD):
        gpu.faults[0], worker = fault, LocalWorker()
        status = worker.load(load)
        assert (status.weights_origin, "Importing held weights failed" in status.unheld_reason) == (origin, bool(fault))
        logits.append(worker.logits())
    assert all(torch.equal(each, logits[0]) for each in logits)


@pytest.mark.parametrize("sizes_mib", [(32, 48, 224, 112), (1013, 507, 30, 23), (3, 6)], ids=str)
def test_a_model_that_nearly_fills_the_gpu_takes_few_chunks(gpu, sizes_mib):
    source, rooms, filled, total = GpuChunks(DEVICE), [], 1, 0
    while total < 70 << 30:
        for size in (mib * MIB for mib in sizes_mib):
            if (place := next((i for i, room in enumerate(rooms) if room >= size), None)) is None:
                rooms.append(len(source.allocate(size, filled).data))
                filled, gpu.free_bytes, place = filled + rooms[-1], gpu.free_bytes - rooms[-1], -1
            rooms[place] -= size
            total += size
    assert len(rooms) <= 48 and filled < 1.08 * total
