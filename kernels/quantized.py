"""Quantised matrices on the host, in the one form that every back end packs from."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from phalanx.kernels.stored_codes import StoredCodes, expand, split_octets
from phalanx.kernels.uploads import upload

GROUP_SIZES = (128, 64, 32)
NVFP4_GROUP = 16
MXFP4_GROUP = 32


@dataclass(frozen=True)
class Quantized:
    """Stored column k of row r is (codes[r, k] - zeros[r, g]) * scales[r, g], where g is k // group_size.

    It multiplies input k, or with `sources` input sources[k]. Sources put scattered groups together, and pad short ones
    with columns whose value is zero.

    With `is_float` a code is a minifloat, E4M3 or E2M1 by its bits. The zeros are then 0, and the scales float32.
    E2M1's scales are 0 or powers of two, as in MXFP4.

    Minifloats may also have `row_scales`, which multiply a row's finished sum, before any bias. With 4 bits that is
    NVFP4, whose groups have 16 columns and E4M3 scales. With 8 bits every group's scale is 1, and no back end keeps it.

    The parts may be views of a checkpoint's file, so a back end copies what it keeps. It should take the codes from
    `octets`, `codes_on` or `pieces`, none of which expands the whole matrix on the host.
    """

    stored: Tensor | StoredCodes  # a tensor is `codes`
    zeros: Tensor  # uint8 [rows, groups]
    scales: Tensor  # [rows, groups]: float16 for integers, float8_e4m3fn for NVFP4, and otherwise float32
    bits: int  # 4 or 8
    columns: int  # the width of the input
    sources: Tensor | None = None  # int32 [groups * group_size]
    is_float: bool = False
    row_scales: Tensor | None = None  # float32 [rows]
    is_symmetric: bool = False  # whether these are integers whose zeros are all 2 ** (bits - 1), and need not be kept

    @property
    def codes(self) -> Tensor:
        """uint8 [rows, groups * group_size], each below 2**bits."""
        return expand(self.stored)

    @property
    def rows(self) -> int:
        return self.stored.shape[0]

    @property
    def stored_columns(self) -> int:
        return self.stored.shape[1]

    @property
    def group_size(self) -> int:
        """One of GROUP_SIZES, or NVFP4_GROUP."""
        return self.stored_columns // self.scales.shape[1]

    def octets(self, device: torch.device | str) -> Tensor:
        """A new uint8 [rows, stored_columns * bits / 8]. Of two codes in a byte, the low one comes first."""
        if isinstance(codes := self.stored, StoredCodes):
            return codes.octets(device)
        return upload(codes if self.bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4, device)

    def codes_on(self, device: torch.device | str) -> Tensor:
        """A new tensor of `codes`, which the device expands."""
        if isinstance(self.stored, Tensor):
            return upload(self.stored, device)
        return self.octets(device) if self.bits == 8 else split_octets(self.octets(device))

    def pieces(self, height: int) -> Iterator[Tensor]:
        """`codes`, `height` rows at a time. That is a multiple of 8."""
        stored = self.stored
        return iter(stored.split(height)) if isinstance(stored, Tensor) else map(expand, stored.pieces(height))

    def take_rows(self, rows: Tensor) -> "Quantized":
        stored = self.stored
        codes = stored[rows] if isinstance(stored, Tensor) else StoredCodes((stored.octets("cpu")[rows],), self.bits)
        parts = {name: getattr(self, name) for name in ("zeros", "scales", "row_scales")}
        return replace(self, stored=codes, **{name: part[rows] for name, part in parts.items() if part is not None})

    def dense(self) -> Tensor:
        """float32 [rows, columns]."""
        codes = _minifloats(self.codes, self.bits) if self.is_float else self.codes.float()
        codes = codes.unflatten(1, (-1, self.group_size))
        values: Tensor = codes.sub_(self.zeros[..., None]).mul_(self.scales[..., None].float()).flatten(1)
        if self.row_scales is not None:
            values *= self.row_scales[:, None]
        if self.sources is None:
            return values
        return values.new_zeros(self.rows, self.columns).index_add_(1, self.sources.long(), values)


def _minifloats(codes: Tensor, bits: int) -> Tensor:
    # E2M1's fields, moved into the low end of E4M3's exponent and the top of its fraction, are 2^-6 of their value.
    octets = codes if bits == 8 else (codes & 8) << 4 | (codes & 7) << 2
    return octets.view(torch.float8_e4m3fn).float() * (1 if bits == 8 else 64)


def regroup(
    codes: Tensor | StoredCodes,
    zeros: Tensor,
    scales: Tensor,
    groups: Tensor,
    bits: int,
    is_float: bool = False,
    sizes: Sequence[int] = GROUP_SIZES,
) -> Quantized:
    """From groups of any size and order: column k of codes has column groups[k] of zeros and scales.

    The result's groups have the first of `sizes` that needs the least padding.
    """
    present, counts = groups.unique(return_counts=True)
    size = min(sizes, key=lambda size: int((-counts % size).sum()))
    padded = counts + -counts % size
    owners = present.repeat_interleave(padded // size)
    zeros, scales, columns = zeros[:, owners].contiguous(), _held(scales[:, owners], is_float), len(groups)
    if padded.sum() == columns and bool((groups.diff() >= 0).all()):
        return Quantized(_compact(codes), zeros, scales, bits, columns, None, is_float)

    order = groups.argsort(stable=True)
    gaps = padded - counts
    places = torch.arange(columns) + (gaps.cumsum(0) - gaps).repeat_interleave(counts)
    stored = zeros.repeat_interleave(size, 1)
    stored[:, places] = expand(codes)[:, order]
    sources = torch.zeros(stored.shape[1], dtype=torch.int32).index_copy_(0, places, order.int())
    return Quantized(stored.contiguous(), zeros, scales, bits, columns, sources, is_float)


def regroup_run(
    codes: Tensor | StoredCodes,
    zeros: Tensor,
    scales: Tensor,
    columns: range,
    width: int,
    bits: int,
    is_float: bool = False,
    sizes: Sequence[int] = GROUP_SIZES,
) -> Quantized:
    """`regroup`, for consecutive columns of a matrix with groups of `width`. Unless it must pad, it sorts nothing."""
    first, end = columns.start // width, -(-columns.stop // width)
    head = min((first + 1) * width, columns.stop) - columns.start
    common = math.gcd(head, len(columns), width if end - first > 2 else 0)
    if not (size := next((size for size in sizes if common % size == 0), 0)):
        return regroup(codes, zeros, scales, torch.arange(columns.start, columns.stop) // width, bits, is_float, sizes)
    owners = slice(first, end) if size == width else torch.arange(columns.start, columns.stop, size) // width
    zeros, scales = zeros[:, owners].contiguous(), _held(scales[:, owners], is_float)
    return Quantized(_compact(codes), zeros, scales, bits, len(columns), None, is_float)


def _compact(codes: Tensor | StoredCodes) -> Tensor | StoredCodes:
    return codes.contiguous() if isinstance(codes, Tensor) else codes


def _held(scales: Tensor, is_float: bool) -> Tensor:
    is_nvfp4 = scales.dtype == torch.float8_e4m3fn
    return (scales if is_nvfp4 else scales.float() if is_float else scales.half()).contiguous()
