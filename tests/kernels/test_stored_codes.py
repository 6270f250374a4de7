"""Codes that stay packed from the file to the device, and the pinned buffers that carry them."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from phalanx.kernels import uploads
from phalanx.kernels.cpu import ops as cpu_ops
from phalanx.kernels.quantized import Quantized
from phalanx.kernels.stored_codes import StoredCodes, join_codes
from phalanx.kernels.uploads import Uploader, upload

LAYOUTS = [("rows", 4), ("rows", 8), ("gptq", 4), ("gptq", 8), ("awq", 4)]


def stored(layout, codes, bits):
    """Packed a code at a time, from the layouts' definitions."""

    def words(values, order):
        fields = values.long().unflatten(1, (-1, len(order)))
        return sum(fields[..., place] << bits * index for index, place in enumerate(order)).int()

    if layout == "awq":
        return StoredCodes((words(codes.T, (0, 2, 4, 6, 1, 3, 5, 7)).contiguous().T,), bits, is_awq=True)
    run = words(codes, range(32 // bits))
    return StoredCodes((run.T.contiguous().T if layout == "gptq" else run.view(torch.uint8),), bits)


def both_forms(layout, bits):
    """One matrix of three runs, packed and with a byte for each code."""
    torch.manual_seed(0)
    codes, zeros = (torch.randint(2**bits, (88, columns), dtype=torch.uint8) for columns in (96, 3))
    plain = Quantized(codes, zeros, torch.rand(88, 3).half(), bits, 96)
    return replace(plain, stored=join_codes([stored(layout, part, bits) for part in codes.split([24, 8, 56])])), plain


@pytest.fixture
def late_bus(monkeypatch):
    """Sends everything through small buffers. A copy happens only when its event is awaited, or at the end."""
    queued, copy = [], torch.Tensor.copy_

    def drain(count=None):
        for index, pair in enumerate(queued[:count]):
            if pair:
                copy(*pair)
                queued[index] = None

    class LateEvent:
        count = 0

        def record(self, stream):
            self.count = len(queued)

        def synchronize(self):
            drain(self.count)

    def copy_later(out, source, non_blocking=False):
        return queued.append((out, source)) if non_blocking else copy(out, source)

    def send(out, source):
        uploader.send(out, source)
        drain()

    monkeypatch.setattr(torch.cuda, "Event", LateEvent)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(torch.Tensor, "copy_", copy_later)
    uploader = Uploader(torch.device("cpu"), buffer_bytes=200)
    monkeypatch.setattr(uploads, "_uploader_to", lambda device: SimpleNamespace(send=send))
    return queued


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1].T, lambda x: x[:, 1:, 7:99:3], lambda x: x[0, 0, 0]])
def test_no_buffer_is_filled_again_before_the_bus_has_taken_it(late_bus, view):
    source = view(torch.arange(3 * 9 * 150.0).view(3, 9, 150))
    sent = upload(source, "cpu", torch.bfloat16)
    assert torch.equal(sent, source.bfloat16()) and sent.is_contiguous()
    assert len(late_bus) >= sent.nbytes / 200


@pytest.mark.parametrize(("layout", "bits"), LAYOUTS)
def test_packed_runs_give_the_codes_that_they_stand_for(late_bus, layout, bits):
    matrix, plain = both_forms(layout, bits)
    assert len(matrix.stored.runs) == 3
    assert torch.equal(matrix.octets("cpu"), plain.octets("cpu"))
    assert torch.equal(matrix.codes_on("cpu"), plain.codes)
    assert torch.equal(matrix.take_rows(rows := torch.tensor([87, 3, 24])).dense(), plain.dense()[rows])
    for height in 8, 16, 48, 96:
        assert [piece.tolist() for piece in matrix.pieces(height)] == [p.tolist() for p in plain.codes.split(height)]
    assert torch.equal(join_codes([matrix.stored, plain.stored]), plain.codes.repeat(2, 1))


@pytest.mark.parametrize(("layout", "bits"), LAYOUTS)
def test_the_cpu_packs_the_same_bytes_a_few_panels_at_a_time(monkeypatch, layout, bits):
    (matrix, plain), ops = both_forms(layout, bits), cpu_ops.CpuOps(torch.float32, 1)
    whole = ops.pack_quantized(plain)
    monkeypatch.setattr(cpu_ops, "_CODES_AT_ONCE", 32 * 96)
    assert torch.equal(ops.pack_quantized(matrix).data, whole.data)
