"""The layouts of FP8, compressed-tensors and MXFP4 checkpoints, all of which keep a matrix as [rows, columns].

| Codes                                    | Scales                          | Zeros, if there are any             |
| weight, E4M3                             | weight_scale(_inv)              |                                     |
| weight, int8                             | weight_scale                    | weight_zero_point, int8             |
| weight_packed, int32 [rows, columns / n] | weight_scale                    | weight_zero_point, int32 [rows / n] |
| blocks, uint8 [rows, G, 16], of E2M1     | scales, uint8: 2 ** (it - 127)  |                                     |

Every scale multiplies, whatever its name. There is one for the tensor, for each row, for each group of a row, or for
each block. A word holds n codes from its low bits up, and integers in words have half their range added.
"""

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.kernels.quantized import Quantized, regroup
from phalanx.shard.weights.checkpoint import INTEGER_TYPES, Checkpoint
from phalanx.shard.weights.quantization.packed import unpack_octets
from phalanx.shard.weights.quantization.scheme import Scheme

_MX_GROUP = 32


def scale_name(checkpoint: Checkpoint, name: str) -> str:
    """Empty for a matrix in none of these layouts."""
    names = (f"{name}.{part}" for part in ("weight_scale", "weight_scale_inv", "blocks"))
    return next(filter(checkpoint.has, names), "")


def scaled_groups(checkpoint: Checkpoint, scheme: Scheme, name: str, columns: int) -> Tensor:
    """The group of each column."""
    if checkpoint.has(f"{name}.blocks"):
        return torch.arange(columns) // _MX_GROUP
    shape = checkpoint.layout(scale_name(checkpoint, name)).shape
    count = shape[1] if len(shape) == 2 else 1
    if checkpoint.has(f"{name}.weight_g_idx"):
        groups = checkpoint.read(f"{name}.weight_g_idx", (columns,), dtypes=INTEGER_TYPES).long()
        if not 0 <= groups.min() <= groups.max() < count:
            raise ConfigError(f"{name}.weight_g_idx does not fit its {count} groups.")
        return groups
    return torch.arange(columns) // _block(name, columns, count, scheme.group_size)


def read_scaled(
    checkpoint: Checkpoint, scheme: Scheme, name: str, shape: tuple[int, int], rows: Tensor, columns: Tensor
) -> Quantized:
    span = range(int(rows.min()), int(rows.max()) + 1)
    groups = scaled_groups(checkpoint, scheme, name, shape[1])[columns]

    def codes_of(part: str, stored: tuple[int, ...], dtype: torch.dtype, bits: int) -> Tensor:
        read = checkpoint.read(f"{name}.{part}", (shape[0], *stored), span, dtypes=[dtype])
        return unpack_octets(read.contiguous().view(torch.uint8).flatten(1)[rows - span.start], columns, bits)

    if checkpoint.has(f"{name}.blocks"):
        count = shape[1] // _MX_GROUP
        exponents = checkpoint.read(f"{name}.scales", (shape[0], count), span, dtypes=[torch.uint8])[rows - span.start]
        codes = codes_of("blocks", (count, _MX_GROUP // 2), torch.uint8, 4)
        scales = exponents.view(torch.float8_e8m0fnu).float()
        return regroup(codes, torch.zeros_like(exponents), scales, groups, 4, is_float=True)

    scales = _whole(checkpoint, scale_name(checkpoint, name))
    owners = rows // _block(name, shape[0], len(scales), scheme.block_rows)
    bits, is_float, zero_name = 8, False, f"{name}.weight_zero_point"
    if checkpoint.has(f"{name}.weight_packed"):
        words = checkpoint.layout(f"{name}.weight_packed").shape[-1]
        bits = 4 if words == -(-shape[1] // 8) else 8
        codes = codes_of("weight_packed", (-(-shape[1] * bits // 32),), torch.int32, bits)
    elif checkpoint.layout(f"{name}.weight").dtype == torch.int8:
        codes = codes_of("weight", shape[1:], torch.int8, 8) ^ 128
    else:
        codes, is_float = codes_of("weight", shape[1:], torch.float8_e4m3fn, 8), True
    zeros = torch.full(scales.shape, 0 if is_float else 2 ** (bits - 1), dtype=torch.uint8)
    if checkpoint.has(zero_name):
        stored = _whole(checkpoint, zero_name)
        if stored.dtype == torch.int32:
            octets = stored.T.contiguous().view(-1).view(torch.uint8).view(stored.shape[1], -1)
            zeros = unpack_octets(octets, torch.arange(len(scales)), bits).T
        elif not is_float:
            zeros = (zeros + stored.long()).byte()
    return regroup(codes, zeros[owners], scales[owners].float(), groups, bits, is_float)


def _whole(checkpoint: Checkpoint, name: str) -> Tensor:
    """A small tensor, as a matrix."""
    layout = checkpoint.layout(name)
    values = checkpoint.read(name, tuple(layout.shape), dtypes=[layout.dtype])
    return values if values.dim() == 2 else values.reshape(-1, 1)


def _block(name: str, length: int, count: int, given: int) -> int:
    """How many rows or columns share each of `count` scales."""
    if given > 0 and -(-length // given) == count:
        return given
    if length % count:
        raise ConfigError(
            f"{name} has {count} scales for {length} rows or columns, which config.json does not explain."
        )
    return length // count
