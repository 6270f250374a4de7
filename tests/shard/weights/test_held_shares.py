"""What a rank holds of a quantised matrix, on its way to a back end and after."""

import pytest
import torch
from safetensors.torch import save_file

from phalanx.kernels.reference import ReferenceOps
from phalanx.kernels.safe_linear import keep_codes, linear_in_pieces
from phalanx.kernels.stored_codes import StoredCodes
from phalanx.shard.sizing.counting import held_bytes
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.matrices import Matrices, fuse
from phalanx.shard.weights.partition import split
from phalanx.shard.weights.quantization.scheme import Scheme

CPU = torch.device("cpu")


@pytest.fixture
def reader_of(tmp_path):
    def open_reader(scheme, tensors):
        save_file(tensors, path := tmp_path / "model.safetensors")
        return Matrices(Checkpoint([path], lambda done, total: None), scheme, ReferenceOps(CPU, torch.float32))

    torch.manual_seed(0)
    return open_reader


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


@pytest.mark.parametrize("layout", ["awq", "gptq"])
def test_whole_words_stay_packed_and_any_share_has_the_same_values(reader_of, layout):
    codes = words(128, 4) if layout == "awq" else words(16, 32)
    tensors = {"m.qweight": codes, "m.qzeros": words(2, 4), "m.scales": torch.rand(2, 32).half()}
    reader = reader_of(Scheme(layout, 4, 64), tensors)
    by_code = reader.read("m", (32, 128), torch.arange(32), torch.arange(128))
    assert isinstance(by_code.stored, torch.Tensor)
    assert isinstance(fuse([reader.read("m", (32, 128), range(8, 24), range(64, 128))] * 2).stored, StoredCodes)
    for rows in range(32), range(8, 24), range(3, 24), range(8, 13), torch.tensor([9, 2]):
        for columns in range(128), range(32, 96), range(8, 24), range(3, 67), range(8, 13):
            share = reader.read("m", (32, 128), rows, columns)
            assert torch.equal(share.dense(), by_code.dense()[rows][:, columns])


def test_symmetric_integers_keep_no_zeros_unless_they_are_fused_with_others(reader_of):
    tensors = {f"{name}.weight_packed": words(8, 32 if name == "wide" else 16) for name in ("a", "b", "odd", "wide")}
    tensors |= {name.replace("packed", "scale"): torch.rand(8, 4).half() for name in tensors}
    tensors |= {"b.weight_zero_point": torch.zeros(8, 4).char(), "odd.weight_zero_point": torch.eye(8, 4).char()}
    reader = reader_of(Scheme("scaled", 4, 32), tensors)
    for other, bits in {"b": 4.5, "odd": 4.75, "wide": 8.75}.items():
        parts = [reader.read(name, (8, 128), range(4, 8), range(128)) for name in ("a", other)]
        kept = keep_codes(fuse(parts), None, CPU)
        assert 8 * held_bytes(kept) / (8 * 128) == bits
        assert torch.equal(linear_in_pieces(torch.eye(128), kept).T, torch.cat([part.dense() for part in parts]))


def test_fp8_blocks_are_halved_only_if_whole_ones_would_be_far_from_even(reader_of):
    tensors = {"m.weight": torch.randn(4, 1536).to(torch.float8_e4m3fn), "m.weight_scale_inv": torch.rand(1, 12)}
    reader = reader_of(Scheme("scaled", 8, 128, block_rows=128), tensors)
    whole = reader.read("m", (4, 1536), range(4), range(1536)).dense()
    for shards, width, group_size in (4, 384, 128), (8, 192, 64):
        for share in split(1536, shards, reader.input_unit("m", 1536, shards)):
            part = reader.read("m", (4, 1536), range(4), share)
            assert (part.stored_columns, part.group_size, part.sources) == (width, group_size, None)
            assert torch.equal(part.dense(), whole[:, share])
    assert reader.input_unit("m", 1536, 7) == 128
