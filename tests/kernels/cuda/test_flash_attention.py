"""The adapter for flash-attn-4, against a stand-in with that library's rules, and against the library itself."""

import dataclasses
import tomllib
from pathlib import Path

import pytest
import torch

from phalanx.kernels.ops import PLAIN, Softening
from phalanx.protos import BLOCK_SIZE
from tests.kernels.cases import make_layout, random_tables
from tests.kernels.cuda.compare import assert_matches, copy_to, reference

flash = pytest.importorskip("phalanx.kernels.cuda.attention.flash")
paged = pytest.importorskip("phalanx.kernels.cuda.attention.paged")
splits = pytest.importorskip("phalanx.kernels.cuda.attention.splits")
KEYS_IN_A_TILE = 128


def stand_in(
    q, k, v, *, cu_seqlens_q, seqused_k, max_seqlen_q, page_table, softmax_scale, causal, window_size, learnable_sink,
    softcap, num_splits, disable_scheduler_metadata,
):  # fmt: skip
    """The part of `flash_attn.cute.flash_attn_varlen_func` that the adapter uses, with its checks as assertions.

    Like the library, this reads whole tiles of keys, so that NaN before a window spoils a result.
    """
    batch, (_, heads, size) = len(cu_seqlens_q) - 1, q.shape
    assert k.shape == v.shape == (len(k), BLOCK_SIZE, k.shape[2], size) and heads % k.shape[2] == 0
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    for part in (q, k, v):
        # Otherwise the library would copy the whole cache.
        assert part.stride(-1) == 1 and part.data_ptr() % 16 == 0 and all(each % 8 == 0 for each in part.stride()[:-1])
    for part in (cu_seqlens_q, seqused_k, page_table):
        assert part.dtype == torch.int32 and part.stride(-1) == 1 and 0 not in part.stride()
    assert seqused_k.shape == (batch,) and page_table.ndim == 2 and len(page_table) == batch
    assert learnable_sink is None or learnable_sink.shape == (heads,)
    assert causal and max_seqlen_q >= cu_seqlens_q.diff().max()
    # Each of these would otherwise select kernels by the batch.
    assert batch <= 256 and max_seqlen_q > 256 and num_splits == 1 and disable_scheduler_metadata

    out, left = torch.full_like(q, torch.nan), window_size[0]
    for start, stop, length, pages in zip(
        cu_seqlens_q[:-1], cu_seqlens_q[1:], seqused_k.tolist(), page_table, strict=True
    ):
        out[start:stop] = 0
        if not length:
            continue
        # The mask is aligned with the last key, and a window's left side does not count the token itself.
        own = torch.arange(length - (stop - start), length, device=q.device)[:, None]
        oldest = 0 if left is None else max(int(own[0]) - left, 0) // KEYS_IN_A_TILE * KEYS_IN_A_TILE
        seen = torch.arange(oldest, length, device=q.device)
        slots = pages[seen // BLOCK_SIZE], seen % BLOCK_SIZE
        keys, values = (part[slots].float().repeat_interleave(heads // k.shape[2], 1) for part in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[start:stop].float(), keys) * softmax_scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = scores.masked_fill((seen > own) | (seen < own - (length if left is None else left)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if learnable_sink is None else total.logaddexp(learnable_sink.float()[:, None, None])
        out[start:stop] = torch.einsum("hqk,khd->qhd", (scores - total).exp(), values)
    return out, None


def check(ops, spans, window, softening, empty=2):
    """Layers share their blocks' memory. NaN is in freed blocks, past each context, and in the rows of padding."""
    tables, blocks = random_tables([stop for _, stop in spans])
    plain, size = reference(ops.dtype), ops.block_bytes(2, 64)
    memory = torch.full([blocks + 1, size + 256], 255, dtype=torch.uint8)
    cache, slots = plain.cache_in(memory[:, :size], 2, 64), make_layout([(0, stop) for _, stop in spans], tables).slots
    for part in (cache.keys, cache.values):
        part[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE] = torch.randn(len(slots), 2, 64).to(ops.dtype)
    qkv = torch.randn(tokens := sum(stop - start for start, stop in spans), 8 * 64).to(ops.dtype)
    expected = plain.attention(qkv, cache, make_layout(spans, tables), 0.125, window, softening)
    for table, (start, _) in zip(tables, spans, strict=True) if window else ():
        freed = max(start + 1 - window, 0) // BLOCK_SIZE
        table[:freed] = [blocks] * freed
    layout = make_layout([*spans, *[(0, 0)] * empty], [*tables, *[[]] * empty], ops.device)
    layout = dataclasses.replace(layout, max_context_len=max(stop for _, stop in spans))
    qkv, cache = (
        torch.cat([qkv, qkv[:3] * torch.nan]).to(ops.device),
        ops.cache_in(memory.to(ops.device)[:, :size], 2, 64),
    )
    softening, target = copy_to(ops.device, softening), ops._mixer_target
    tiling = paged.default_tiling("prefill", paged.PagedShape.of(qkv, cache, window, softening), target)
    assert_matches(
        flash.flash_attention(tiling, target, qkv, cache, layout, 0.125, window, softening)[:tokens], expected
    )


def check_all(ops):
    spans = [(180, 200), (139, 141), (0, 17)]
    check(ops, spans, 0, PLAIN)
    check(ops, spans, 37, Softening(3, torch.randn(4).to(ops.dtype)))


@pytest.mark.gpu
def test_layouts_page_tables_and_short_queries(make_ops, monkeypatch):
    lengths = []

    def library(*arguments, **options):
        lengths.append(options["seqused_k"].tolist())
        return stand_in(*arguments, **options)

    monkeypatch.setattr(flash, "_library", lambda: library)
    check_all(ops := make_ops(torch.float16))
    check(ops, [(0, 17)], 0, PLAIN, empty=256)
    assert lengths == [[200, 0, 17, 0, 0], [200 - 9 * BLOCK_SIZE, 0, 17, 0, 0]]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_the_library_itself(make_ops):
    ops = make_ops(torch.float16)
    if not flash.offer(paged.PagedShape(ops.dtype, 4, 2, 64), ops._mixer_target):
        pytest.skip("needs an NVIDIA GPU of sm_90 or sm_100, and the flash-attn extra")
    check_all(ops)


def test_it_is_offered_only_where_it_is_installed_and_fits(monkeypatch, tmp_path):
    shape, target = paged.PagedShape(torch.bfloat16, 32, 8, 128), splits.MixerTarget(90, 132)
    for version in ("4.0.0b1", flash.VERSION):
        (folder := tmp_path / version / f"flash_attn_4-{version}.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: flash-attn-4\nVersion: {version}\n")
        monkeypatch.syspath_prepend(folder.parent)
        assert len(flash.offer(shape, target)) == (version == flash.VERSION)
    for change in ({"is_fp8": True}, {"dtype": torch.float32}, {"head_size": 80}):
        assert not flash.offer(shape._replace(**change), target)
    for change in ({"deterministic": True}, {"architecture": 80}, {"architecture": 120}):
        assert not flash.offer(shape, dataclasses.replace(target, **change))
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["flash-attn"] == [f"flash-attn-4=={flash.VERSION}"]
