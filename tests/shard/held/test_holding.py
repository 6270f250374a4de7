"""When a worker reuses held weights, and when it must not."""

import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from phalanx.host import held_weights
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.held import host_chunks
from phalanx.shard.held.chunks import CannotHoldError
from phalanx.shard.held.holding import set_name
from phalanx.shard.worker import slices
from tests.failures.test_changed_files import answer, flip_a_bit, kill
from tests.shard.held.rig import FILES, HELD, KEPT, LocalWorker, new_load

WRITER = """
import ctypes, os
from phalanx.shard.held.host_chunks import HostChunks
chunk = HostChunks().allocate(8, 0)
chunk.data[:8] = 7
fd = chunk.seal(8)
try:
    os.pwrite(fd, b"x", 0)
except PermissionError:
    print(chunk.data[0].item(), flush=True)
ctypes.memset(chunk.data.data_ptr(), 0, 1)
"""


def fetched(load):
    return held_weights.fetch(load.held_key, 0, set_name(load.slice))


def is_held(load):
    for fd in (fds := fetched(load)) or ():
        os.close(fd)
    return bool(fds)


def overwrite(load, index, offset):
    fds = fetched(load)
    os.pwrite(fds[index], bytes([os.pread(fds[index], 1, offset)[0] ^ 1]), offset)
    for fd in fds:
        os.close(fd)


@pytest.mark.slow
def test_even_the_writer_cannot_write_once_it_has_sealed():
    result = subprocess.run([sys.executable, "-c", WRITER], capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.returncode) == ("7\n", -signal.SIGSEGV)


def test_a_new_scheduler_reuses_weights_only_if_the_files_and_its_settings_are_the_same(tiny, tmp_path, key):
    load, worker = new_load(shutil.copytree(tiny, tmp_path / "model"), key), LocalWorker()
    first = worker.load(load).weights_id
    assert worker.load(load).weights_origin == KEPT
    load.slice.max_num_seqs += 1
    assert worker.load(load, is_new_run=True).weights_origin == KEPT
    assert LocalWorker().load(load).weights_origin == HELD

    flip_a_bit(tmp_path / "model" / "model.safetensors")
    status = worker.load(load, is_new_run=True)
    assert status.weights_origin == FILES and status.weights_id != first
    load.identity.settings_digest = "another tokenizer"
    assert LocalWorker().load(load).weights_origin == FILES


def test_another_slice_replaces_the_set_and_doubt_reads_it_again(tiny, key):
    load, other, worker = new_load(tiny, key), new_load(tiny, key, dtype="bfloat16"), LocalWorker()
    worker.load(load)
    assert worker.load(other).weights_origin == FILES
    assert is_held(other) and not is_held(load)
    other.distrusts_weights = True
    assert worker.load(other).weights_origin == LocalWorker().load(other).weights_origin == FILES


def test_weights_that_fail_the_self_check_are_not_committed(tiny, key, monkeypatch):
    monkeypatch.setattr(slices, "check_kernels", lambda *_: {"linear": "planted"})
    (load := new_load(tiny, key)).self_check = True
    assert dict(LocalWorker().load(load).failed_checks) == {"linear": "planted"}
    assert not is_held(load)


def test_a_flipped_bit_is_reported_and_its_set_never_used_again(tiny, key, monkeypatch):
    monkeypatch.setattr(host_chunks, "WRITE_SEAL", 0)
    monkeypatch.setattr(host_chunks.HostChunks, "piece_bytes", 1 << 18)
    load, worker = new_load(tiny, key), LocalWorker()
    load.check_interval_s = 0.01
    status, expected = worker.load(load), worker.logits()
    assert not status.HasField("failure")
    overwrite(load, 1, (1 << 18) + 5)
    deadline = time.monotonic() + 60
    while not status.HasField("failure") and time.monotonic() < deadline:
        time.sleep(0.01)
    assert status.failure.kind == pb.Failure.KIND_DAMAGED_WEIGHTS
    assert "bytes 262,144 to" in status.failure.message
    assert not is_held(load)
    load.check_interval_s = 0
    assert worker.load(load).weights_origin == FILES
    assert torch.equal(worker.logits(), expected)


def test_damage_to_an_old_set_leaves_alone_the_set_that_replaced_it(tiny, key, monkeypatch):
    monkeypatch.setattr(host_chunks, "WRITE_SEAL", 0)
    load, old = new_load(tiny, key), LocalWorker()
    load.check_interval_s = 0.01
    status, fds = old.load(load), fetched(load)
    load.check_interval_s, load.distrusts_weights = 0, True
    assert LocalWorker().load(load).weights_origin == FILES
    os.pwrite(fds[1], bytes([os.pread(fds[1], 1, 0)[0] ^ 1]), 0)
    for fd in fds:
        os.close(fd)
    deadline = time.monotonic() + 60
    while not status.HasField("failure") and time.monotonic() < deadline:
        time.sleep(0.01)
    assert status.failure.kind == pb.Failure.KIND_DAMAGED_WEIGHTS
    assert is_held(load)


def test_a_damaged_manifest_is_a_miss(tiny, key):
    LocalWorker().load(load := new_load(tiny, key))
    manifest, *chunks = fetched(load)
    os.write(copy := os.memfd_create("copy"), os.pread(manifest, 1 << 20, 0).replace(b"1e-0", b"1e-1", 1))
    held_weights.commit(key, 0, set_name(load.slice), [copy, *chunks])
    for fd in (manifest, copy, *chunks):
        os.close(fd)
    assert LocalWorker().load(load).weights_origin == FILES


@pytest.mark.parametrize("refused", ["allocate", "seal", "commit"])
def test_weights_that_cannot_be_held_still_serve_and_say_why(tiny, key, monkeypatch, refused):
    def refuse(*_):
        raise CannotHoldError("planted")

    (plain := LocalWorker()).load(new_load(tiny, b""))
    if refused != "commit":
        monkeypatch.setattr(host_chunks.HostChunks if refused == "allocate" else host_chunks.HostChunk, refused, refuse)
    status = (worker := LocalWorker()).load(load := new_load(tiny, b"no holder" if refused == "commit" else key))
    assert ("no service" if refused == "commit" else "planted") in status.unheld_reason
    assert torch.equal(worker.logits(), plain.logits()) and not is_held(load)


@pytest.mark.slow
def test_a_server_recovers_from_held_weights_with_its_checkpoint_erased(deployment, tiny, tmp_path):
    path = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    server = deployment.serve(path.parent)
    server.wait_serving()
    expected = answer(server)
    # A file that is only deleted could still be read through its pin.
    os.truncate(path, 0)
    path.unlink()
    server.wait_serving(kill(server, psutil.Process(server.worker(0)).ppid()))
    assert answer(server) == expected
    assert server.status()["shards"][0]["weights"] == "held"
