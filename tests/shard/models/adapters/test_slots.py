import pytest
import torch

from phalanx.formats.module_names import module_key
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.low_rank import LowRankTerm
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.models.adapters.slots import AdapterSlots, slot_bytes
from phalanx.shard.models.adapters.targets import AdapterTarget
from tests.shard.stand_ins import self_check

ROWS, COLUMNS = torch.tensor([5, 0, 2]), range(2, 6)
TARGETS = [AdapterTarget.of([(f"h.{n}.up", 6, ROWS[:1]), (f"h.{n}.up", 6, ROWS[1:])], 8, COLUMNS) for n in (0, 1)]
A, B = torch.arange(24.0).view(3, 8), torch.arange(18.0).view(6, 3)


def rows(matrix, first=0, stop=None, **fields):
    usual = {"module": "transformer.h.1.up", "rank": 3, "scale": 0.5, "is_b": matrix is B, "dtype": "float32"}
    return pb.AdapterRows(first_row=first, data=matrix[first:stop].numpy().tobytes(), **usual | fields)


def test_a_slot_is_filled_piece_by_piece_with_this_ranks_slice_and_emptied():
    slots = AdapterSlots(TARGETS, ops := CpuOps(torch.float32, 1), 2, 4)

    def term(target):
        both = LowRankTerm(slots.banks[target], torch.tensor([1, 0], dtype=torch.int32))
        ops.add_low_rank(torch.ones(2, 4), both, out := torch.zeros(2, 3))
        return out.tolist()

    slots.fill(pb.AdapterPart(slot=1, is_first=True, rows=[rows(A, 0, 1), rows(B, 0, 4)]))
    assert slots.digests == ["", ""]
    slots.fill(pb.AdapterPart(slot=1, rows=[rows(A, 1), rows(B, 4)], digest="d"))
    assert slots.digests == ["", "d"]
    assert term(1) == [(0.5 * B[ROWS] @ A[:, 2:6].sum(1)).tolist(), [0, 0, 0]] and term(0) == [[0, 0, 0]] * 2
    slots.fill(pb.AdapterPart(slot=1, is_first=True))
    assert slots.digests == ["", ""] and term(1) == term(0)
    assert slots.adaptable == [pb.Adaptable(name="h.*.up", layers=[0, 1], inputs=8, outputs=6)]
    assert slots.nbytes == 2 * slot_bytes(TARGETS, torch.float32, 4) == slots.banks[0].data.stride(0) * 2 * 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"slot": 2}, "has 2 slots"),
        ({"is_first": False}, "first part"),
        ({"rows": [rows(A, module="h.2.up")]}, "no place for h.2.up"),
        ({"rows": [rows(A, rank=5)]}, "no place"),
        ({"rows": [rows(A), rows(B), rows(A)]}, "no place"),
        ({"rows": [rows(A, 1)]}, "in order"),
        ({"rows": [rows(A), rows(B, 0, 5)], "digest": "d"}, "without all of h.1.up"),
    ],
)
def test_refuses_a_part_that_does_not_fit(fields, message):
    slots = AdapterSlots(TARGETS, CpuOps(torch.float32, 1), 2, 4)
    with pytest.raises(ValueError, match=message):
        slots.fill(pb.AdapterPart(**{"is_first": True} | fields))
    assert slots.digests == ["", ""]


def test_a_module_has_one_key_however_its_model_is_nested():
    prefixes = ("", "model.", "model.language_model.", "language_model.model.", "backbone.")
    assert {module_key(f"{prefix}layers.0.model.up") for prefix in prefixes} == {"layers.0.model.up"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "path"), [("", None), ("add_low_rank", "add_low_rank"), ("low_rank_linear_into", "fusion")]
)
def test_the_self_check_finds_a_kernel_that_adds_nothing(tiny, monkeypatch, kernel, path):
    ops = CpuOps(torch.bfloat16, 1)
    call = ops.stream.call

    def without_slots(name, *arguments, **options):
        is_slots = [name == kernel and getattr(each, "dtype", None) == torch.int32 for each in arguments]
        call(name, *(torch.full_like(a, -1) if b else a for a, b in zip(arguments, is_slots, strict=True)), **options)

    monkeypatch.setattr(ops.stream, "call", without_slots)
    assert list(self_check(tiny, ops, lora=pb.LoraSlots(slots=1, max_rank=4))[1]) == ([path] if path else [])
