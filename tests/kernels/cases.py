"""Inputs that the tests of every back end share."""

import itertools

import torch

from phalanx.kernels.ops import Layout, SamplingTensors
from phalanx.kernels.quantized import NVFP4_GROUP, Quantized, regroup
from phalanx.protos import BLOCK_SIZE


def random_tables(context_lens, seed=0):
    """A shuffled block table for each sequence, and the size of a pool that holds them all."""
    counts = [-(-length // BLOCK_SIZE) for length in context_lens]
    num_blocks = sum(counts) + 3
    order = iter(torch.randperm(num_blocks, generator=torch.Generator().manual_seed(seed)).tolist())
    return [list(itertools.islice(order, count)) for count in counts], num_blocks


def make_layout(spans, tables, device="cpu"):
    """The layout of a step in which sequence s computes positions spans[s] = (start, stop)."""

    def ints(values):
        return torch.tensor(list(values), dtype=torch.int32, device=device)

    tokens = [(table, p) for span, table in zip(spans, tables, strict=True) for p in range(*span)]
    return Layout(
        positions=ints(p for _, p in tokens),
        slots=ints(table[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for table, p in tokens),
        query_starts=ints(itertools.accumulate((stop - start for start, stop in spans), initial=0)),
        context_lens=ints(stop for _, stop in spans),
        table_starts=ints(itertools.accumulate(map(len, tables[:-1]), initial=0)),
        block_tables=ints(itertools.chain(*tables)),
        max_query_len=max(stop - start for start, stop in spans),
    )


def assert_ignores_freed_blocks(ops, window, heads=2, kv_heads=1, head_size=16):
    """Points each table entry before a window at a block of NaN or infinity, and requires the same bits."""
    # The windows start at a block's first slot, its last and its middle, and not where a tile of keys starts.
    decodes = [(oldest + window - 1, oldest + window) for oldest in (16, 47, 280)]
    chunks = [(oldest + window - 1, oldest + window + count) for oldest, count in ((48, 20), (31, 1), (275, 2))]
    for spans in (decodes, [*chunks, decodes[0], (0, 3)]):
        tables, num_blocks = random_tables([stop for _, stop in spans])
        # A masked read of a table gives block 0, so that is the poisoned one.
        tables = [[block + 1 for block in table] for table in tables]
        cache = ops.new_cache(num_blocks + 1, kv_heads, head_size)
        cache.keys.normal_(), cache.values.normal_()
        layout = make_layout(spans, tables, ops.device)
        qkv = torch.randn(len(layout.slots), (heads + 2 * kv_heads) * head_size).to(ops.device, ops.activation_dtype)
        expected = ops.attention(qkv, cache, layout, 0.3, window).clone()
        assert expected.isfinite().all()
        for table, (start, _) in zip(tables, spans, strict=True):
            freed = max(start + 1 - window, 0) // BLOCK_SIZE
            table[:freed] = [0] * freed
        for poison in (torch.nan, torch.inf):
            cache.keys[0] = cache.values[0] = poison
            actual = ops.attention(qkv, cache, make_layout(spans, tables, ops.device), 0.3, window)
            assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


def rope_table(positions, head_size, device="cpu"):
    angles = torch.outer(torch.arange(positions).float(), 1e4 ** -(torch.arange(0, head_size, 2) / head_size))
    return torch.cat([angles.cos(), angles.sin()], -1).to(device)


def make_sampling(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seed=0, position=None, device="cpu"):
    """Each setting is one value or a list of one a row. Positions default to the row's number."""

    def column(value, dtype):
        return torch.tensor(value, dtype=dtype, device=device).expand(rows).contiguous()

    return SamplingTensors(
        temperatures=column(temperature, torch.float32),
        top_ks=column(top_k, torch.int32),
        top_ps=column(top_p, torch.float32),
        min_ps=column(min_p, torch.float32),
        seeds=column(seed, torch.int64),
        positions=column(list(range(rows)) if position is None else position, torch.int32),
    )


def random_coded(rows, columns, coding):
    """A matrix in one of CODINGS or ROW_CODINGS, whose products with unit inputs are about one."""
    if coding == "dense":
        return torch.randn(rows, columns) / columns**0.5
    if coding in ROW_CODINGS:
        return _random_row_scaled(rows, columns, 4 if coding == "nvfp4" else 8)
    bits, is_float = 8 if coding.endswith("8") else 4, coding.startswith("float")
    codes, zeros = (torch.randint(2**bits, (rows, n), dtype=torch.uint8) for n in (columns, -(-columns // 32)))
    # The largest E4M3 codes are NaN.
    codes[is_float & (codes & 127 == 127)] = 0
    scales = (torch.rand(zeros.shape) + 1) / (2**bits * columns**0.5)
    scales = torch.ldexp(torch.ones(zeros.shape), -torch.randint(6, 9, zeros.shape)) if coding == "float4" else scales
    groups = torch.randperm(columns) // 32 if coding == "scattered" else torch.arange(columns) // 32
    return regroup(codes, zeros * (not is_float), scales, groups, bits, is_float)


def _random_row_scaled(rows, columns, bits):
    """Padded with sources, if the columns are not whole groups."""
    size = NVFP4_GROUP if bits == 4 else 32
    groups = -(-columns // size)
    codes = torch.randint(2**bits, (rows, groups * size), dtype=torch.uint8)
    codes[codes & 127 == 127] = codes[:, columns:] = 0
    sources = torch.arange(groups * size).int() % columns if columns % size else None
    scales = (
        torch.randint(127, (rows, groups)).byte().view(torch.float8_e4m3fn) if bits == 4 else torch.ones(rows, groups)
    )
    row_scales = (torch.rand(rows) + 1) / (300 * columns**0.5)
    return Quantized(codes, torch.zeros(rows, groups).byte(), scales, bits, columns, sources, True, row_scales)


ROW_CODINGS = ["nvfp4", "row_float8"]
CODINGS = ["dense", "int4", "int8", "float4", "float8", "scattered"]
