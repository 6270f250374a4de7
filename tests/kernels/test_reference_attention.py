"""The reference's attention is the oracle of the others, and their safe path."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from phalanx.kernels import reference
from phalanx.kernels.ops import Softening
from tests.kernels.cases import assert_ignores_freed_blocks, make_layout, random_tables

OPS = reference.ReferenceOps(torch.device("cpu"), torch.float32)
HEADS, KV_HEADS, SIZE = 4, 2, 8


def step(spans):
    torch.manual_seed(0)
    tables, num_blocks = random_tables([stop for _, stop in spans])
    cache, layout = OPS.new_cache(num_blocks, KV_HEADS, SIZE), make_layout(spans, tables)
    cache.keys.normal_(), cache.values.normal_()
    return torch.randn(len(layout.slots), (HEADS + 2 * KV_HEADS) * SIZE), cache, layout, tables


@pytest.mark.parametrize("window", [0, 5, 40])
@pytest.mark.parametrize("softening", [Softening(), Softening(2, torch.tensor([-1.0, 0, 2, 9]))], ids=["plain", "soft"])
def test_pieces_give_one_softmax_over_the_context(monkeypatch, window, softening):
    monkeypatch.setattr(reference, "KEYS_AT_ONCE", 32)
    monkeypatch.setattr(reference, "SCORES_AT_ONCE", 32 * HEADS * 50)
    qkv, cache, layout, tables = step(spans := [(0, 100), (70, 71), (30, 95)])
    output = OPS.attention(qkv, cache, layout, 0.7, window, softening)
    places = [(table, position) for table, span in zip(tables, spans, strict=True) for position in range(*span)]
    for row, (table, position) in enumerate(places):
        seen = slice(max(position + 1 - window, 0) if window else 0, position + 1)
        keys, values = (
            part[table].transpose(0, 1).flatten(1, 2)[:, seen].repeat_interleave(2, 0)
            for part in (cache.keys, cache.values)
        )
        scores = 0.7 * torch.einsum("hd,hkd->hk", qkv[row, : HEADS * SIZE].view(HEADS, SIZE), keys)
        if softening.cap:
            scores = torch.cat([2 * (scores / 2).tanh(), softening.sinks[:, None]], 1)
        expected = torch.einsum("hk,hkd->hd", scores.softmax(1)[:, : keys.shape[1]], values)
        torch.testing.assert_close(output[row], expected.flatten())


@pytest.mark.parametrize("window", [1, 16, 37])
def test_freed_blocks_change_no_bit(window):
    assert_ignores_freed_blocks(OPS, window)


def test_no_tensor_of_a_long_prefill_is_larger_than_a_piece():
    class Largest(TorchFunctionMode):
        elements = 0

        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    qkv, cache, layout, _ = step([(7000, 8500)])
    with Largest() as largest:
        OPS.attention(qkv, cache, layout, 1)
    assert largest.elements == reference.SCORES_AT_ONCE < HEADS * 1500 * 8500
