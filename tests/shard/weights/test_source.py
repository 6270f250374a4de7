"""A worker gets the bytes that its run began with, or a refusal."""

import os
import random
import secrets
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from phalanx.errors import ConfigError
from phalanx.host import pins
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.weights import digests
from phalanx.shard.weights.source import Source
from tests.models import save_tiny
from tests.packing import save_packed
from tests.shard.stand_ins import new_runner

SHAPE, ROW_BYTES, PIECE_BYTES = (64, 256), 1024, 5000
TABLE = torch.arange(64 * 256.0).view(SHAPE)


class Run:
    """One scheduler's run. Each load is that of a new worker."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "model.safetensors"
        self.identity = pb.Identity(pin_key=secrets.token_bytes(16))
        folder.mkdir()
        save_file({"table": TABLE}, self.path)

    @property
    def source(self):
        return Source(pb.Slice(model=str(self.folder), folder=str(self.folder), threads=2), self.identity)

    def load(self, rows=range(64), meanwhile=lambda: None):
        def build(checkpoint):
            view = checkpoint.read("table", SHAPE, rows)
            meanwhile()
            return view.clone()

        return self.source.load(build)

    def begin(self):
        self.identity.weights_id = (loaded := self.load()).weights_id
        return loaded

    def edit(self, row, byte=0):
        """In place, and keeping the file's size and modification time."""
        before = self.path.stat()
        with self.path.open("r+b") as file:
            old = os.pread(file.fileno(), 1, at := before.st_size - (64 - row) * ROW_BYTES + byte)
            os.pwrite(file.fileno(), bytes([old[0] ^ 1]), at)
        os.utime(self.path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def replace(self, table):
        save_file({"table": table}, self.folder / "new")
        (self.folder / "new").rename(self.path)


@pytest.fixture(params=[0, 1 << 20], ids=["on threads", "in the read"])
def run(tmp_path, monkeypatch, request):
    monkeypatch.setattr(digests, "_THREADED_BYTES", request.param)
    monkeypatch.setattr(digests, "LEAST_PIECE_BYTES", PIECE_BYTES)
    return Run(tmp_path / "model")


@pytest.fixture
def digested(monkeypatch):
    sizes, digest = [], digests.Digests._digest

    def noting(self, pieces, entries, *span):
        digest(self, pieces, entries, *span)
        sizes.extend(stop - start for start, stop in map(pieces.bounds, entries))

    monkeypatch.setattr(digests.Digests, "_digest", noting)
    return sizes


def test_every_bit_counts_towards_the_id_and_so_do_the_settings(run):
    def first_id(settings=""):
        run.identity = pb.Identity(settings_digest=settings)
        return run.load(range(1)).weights_id

    rng = random.Random(0)
    ids = [first_id(), first_id("others")]
    assert first_id() == ids[0]
    for row, byte in [(0, 0), (63, ROW_BYTES - 1), *((row, rng.randrange(ROW_BYTES)) for row in range(1, 63))]:
        run.edit(row, byte)
        ids.append(first_id())
    assert len(set(ids)) == len(ids)


def test_an_edit_is_refused_by_every_slice_that_has_it(run):
    run.begin()
    rng = random.Random(0)
    for _ in range(40):
        rows = range(start := rng.randrange(64), rng.randint(start + 1, 64))
        run.edit(*(place := (rng.choice([rows[0], rows[-1]]), rng.choice([0, ROW_BYTES - 1]))))
        with pytest.raises(ConfigError, match=r"began with the weights \w{32}, and now .* other values of table"):
            run.load(rows)
        run.edit(*place)
        assert torch.equal(run.load(rows).result, TABLE[rows.start : rows.stop])


@pytest.mark.parametrize("change", ["replace", "delete", "rename"])
def test_a_reload_does_not_depend_on_the_files_names(run, change):
    run.begin()
    if change == "replace":
        run.replace(-TABLE)
    else:
        shutil.rmtree(run.folder) if change == "delete" else run.folder.rename(run.folder.with_name("old"))
    assert torch.equal(run.load().result, TABLE)


@pytest.mark.parametrize("damage", [lambda run: run.edit(9), lambda run: os.truncate(run.path, 900)])
def test_a_file_that_was_written_to_can_be_replaced_by_a_good_copy(run, damage):
    run.begin()
    damage(run)
    with pytest.raises(ConfigError, match="Put the old files back"):
        run.load()
    run.replace(-TABLE)
    with pytest.raises(ConfigError, match=r"and now the files in \S+ give \w{32}"):
        run.load()
    run.replace(TABLE)
    assert torch.equal(run.load().result, TABLE)


@pytest.mark.parametrize("is_first", [True, False])
def test_an_edit_between_a_digest_and_its_use_is_refused(run, digested, is_first):
    if not is_first:
        run.begin()
    digested.clear()
    edits = [5]

    def edit_once_digested():
        while edits and sum(digested) < TABLE.nbytes:
            os.sched_yield()
        if edits:
            run.edit(edits.pop())

    with pytest.raises(ConfigError, match="other values of table"):
        run.load(meanwhile=edit_once_digested)


def test_a_deletion_in_the_middle_of_a_load_does_no_harm(run):
    run.begin()
    assert torch.equal(run.load(meanwhile=lambda: run.path.unlink(missing_ok=True)).result, TABLE)


def test_only_one_of_a_machines_workers_digests_what_none_of_them_reads(run, digested):
    first = run.load(range(8))
    assert sum(digested) == TABLE.nbytes
    for weights_id in ("", first.weights_id):
        digested.clear()
        run.identity.weights_id = weights_id
        assert run.load(range(8, 16)).weights_id == first.weights_id
        assert 8 * ROW_BYTES <= sum(digested) <= 8 * ROW_BYTES + 2 * PIECE_BYTES


def test_a_standby_on_another_machine_pins_only_the_right_files(run, digested):
    run.begin()
    run.identity.pin_key = secrets.token_bytes(16)
    run.replace(-TABLE)
    with pytest.raises(ConfigError, match="began with"):
        run.source.prepare()
    run.replace(TABLE)
    run.source.prepare()
    run.path.unlink()
    digested.clear()
    assert torch.equal(run.load(range(2)).result, TABLE[:2])
    assert digested == [PIECE_BYTES]


def test_verifying_reads_only_files_that_may_have_changed(run, digested):
    stamps = run.begin().stamps
    digested.clear()
    run.source.verify(stamps)
    assert not digested
    run.edit(63)
    with pytest.raises(ConfigError, match="other values of table"):
        run.source.verify(stamps)


def test_a_pin_can_have_more_files_than_one_message_carries(tmp_path):
    key, paths = secrets.token_bytes(16), [tmp_path / str(index) for index in range(600)]
    for path in paths:
        path.write_text(path.name)
    assert pins.fetch(key) is None
    assert pins.offer(key, pins.Pin.open(paths))
    assert not pins.offer(key, pins.Pin.open([]))
    shutil.rmtree(tmp_path)
    pin = pins.fetch(key)
    assert pin.paths == paths
    assert [os.pread(fd, 9, 0).decode() for fd in pin.file_fds] == [path.name for path in paths]


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("kind", ["llama", "gptq", "mixtral", "phi"])
def test_no_loaded_weight_is_a_view_of_the_file(tmp_path, kind, is_native):
    """In the checkpoint's own type, where a conversion makes no copy."""
    save_tiny(folder := tmp_path / "dense", kind.replace("gptq", "llama"), num_hidden_layers=1, intermediate_size=64)
    if kind == "gptq":
        save_packed(folder, folder := tmp_path / "packed", "gptq", 32, shuffled=True)
    ops = CpuOps(torch.float32, 1) if is_native else ReferenceOps(torch.device("cpu"), torch.float32)
    runner = new_runner(folder, ops, model_impl="auto")
    assert runner.decoder.weight_bytes
    assert str(folder) not in Path("/proc/self/maps").read_text()
