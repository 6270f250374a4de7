"""The layouts of AWQ and GPTQ checkpoints.

For a matrix [rows, columns] with G groups of columns, and n codes to an int32:

|      | qweight             | qzeros        | scales    | order in an int32, from its low bits |
| AWQ  | [columns, rows / n] | [G, rows / n] | [G, rows] | 0 2 4 6 1 3 5 7                      |
| GPTQ | [columns / n, rows] | [G, rows / n] | [G, rows] | 0 1 2 ...                            |

GPTQ's first version stores each zero less one. Its g_idx [columns], if there is one, has the group of each column.
"""

from dataclasses import replace

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.kernels.quantized import Quantized, regroup
from phalanx.kernels.stored_codes import StoredCodes, split_octets
from phalanx.shard.weights.checkpoint import INTEGER_TYPES, Checkpoint
from phalanx.shard.weights.indices import Indices, as_tensor, simplified, span_of
from phalanx.shard.weights.quantization.scheme import Scheme

_AWQ_PLACES = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7]).argsort()


def column_groups(checkpoint: Checkpoint, scheme: Scheme, name: str, columns: int) -> Tensor:
    size = _group_size(checkpoint, scheme, name, columns)
    if not checkpoint.has(f"{name}.g_idx"):
        return torch.arange(columns) // size
    groups = checkpoint.read(f"{name}.g_idx", (columns,), dtypes=INTEGER_TYPES).long()
    if not 0 <= groups.min() <= groups.max() < -(-columns // size):
        raise ConfigError(f"{name}.g_idx does not fit the group size of {size} in config.json.")
    return groups


def read_packed(
    checkpoint: Checkpoint, scheme: Scheme, name: str, shape: tuple[int, int], rows: Indices, columns: Indices
) -> Quantized:
    all_rows, all_columns = shape
    all_groups = -(-all_columns // _group_size(checkpoint, scheme, name, all_columns))
    if scheme.format != "awq":
        # Rules in the config may give this module the other width.
        words = checkpoint.layout(f"{name}.qweight").shape[0]
        scheme = replace(scheme, bits=next((b for b in (4, 8) if words == -(-all_columns * b // 32)), scheme.bits))
    our_rows, our_columns = as_tensor(rows), as_tensor(columns)
    present, groups = column_groups(checkpoint, scheme, name, all_columns)[our_columns].unique(return_inverse=True)
    per_word = 32 // scheme.bits

    def read(part: str, sizes: tuple[int, int], first: Tensor, second: Tensor, packed: int | None) -> Tensor:
        """[len(first), len(second)] of a stored tensor, whose dimension `packed` is in words."""
        indices, units = (first, second), [per_word if dimension == packed else 1 for dimension in range(2)]
        spans = [range(int(i.min()) // unit, int(i.max()) // unit + 1) for i, unit in zip(indices, units, strict=True)]
        stored_shape = tuple(-(-size // unit) for size, unit in zip(sizes, units, strict=True))
        stored = checkpoint.read(f"{name}.{part}", stored_shape, *spans, dtypes=() if packed is None else INTEGER_TYPES)
        first, second = (i - span.start * unit for i, span, unit in zip(indices, spans, units, strict=True))
        if packed is None:
            return stored.index_select(0, first)[:, _as_slice(second)]
        _check_words(stored, f"{name}.{part}", scheme)
        if packed == 1:
            return _unpack(stored[first], second, scheme)
        return _unpack(stored.T[second], first, scheme).T

    codes: Tensor | StoredCodes | None = _whole_words(checkpoint, scheme, f"{name}.qweight", shape, rows, columns)
    if codes is None:
        codes = read("qweight", (all_columns, all_rows), our_columns, our_rows, packed=int(scheme.format == "awq")).T
    zeros = read("qzeros", (all_groups, all_rows), present, our_rows, packed=1)
    if scheme.format == "gptq":
        zeros = (zeros + 1) & (2**scheme.bits - 1)
    scales = read("scales", (all_groups, all_rows), present, our_rows, packed=None)
    return regroup(codes, zeros.T, scales.T, groups, scheme.bits)


def _whole_words(
    checkpoint: Checkpoint, scheme: Scheme, name: str, shape: tuple[int, int], rows: Indices, columns: Indices
) -> StoredCodes | None:
    """The codes as they are stored, unless the wanted ones share words with others."""
    is_awq, per_word = scheme.format == "awq", 32 // scheme.bits
    packed = rows if is_awq else columns
    if not isinstance(packed, range) or packed.start % per_word or packed.stop % per_word or len(columns) % 2:
        return None
    words = span_of(packed, per_word)
    if is_awq:
        stored = checkpoint.gather(name, (shape[1], -(-shape[0] // per_word)), columns, words, dtypes=INTEGER_TYPES)
    else:
        stored = checkpoint.gather(name, (-(-shape[1] // per_word), shape[0]), words, rows, dtypes=INTEGER_TYPES)
    _check_words(stored, name, scheme)
    return StoredCodes((stored.T,), scheme.bits, is_awq)


def _as_slice(indices: Tensor) -> slice | Tensor:
    return slice(run.start, run.stop) if isinstance(run := simplified(indices), range) else run


def _check_words(stored: Tensor, name: str, scheme: Scheme) -> None:
    if stored.dtype != torch.int32:
        raise ConfigError(f"{name} is {stored.dtype}, and {scheme.format} packs into int32.")


def _group_size(checkpoint: Checkpoint, scheme: Scheme, name: str, columns: int) -> int:
    """Of the sizes that the config names, the one that gives this module as many groups as it has scales."""
    usual, *others = (
        columns if size == -1 else min(size, columns) for size in (scheme.group_size, *scheme.other_group_sizes)
    )
    count = checkpoint.layout(f"{name}.scales").shape[0] if others else 0
    fitting = sorted({size for size in (usual, *others) if -(-columns // size) == count})
    if len(fitting) > 1 and not checkpoint.has(f"{name}.g_idx"):
        raise ConfigError(f"{name} has no g_idx, and its scales fit groups of both {fitting[0]} and {fitting[1]}.")
    return fitting[0] if fitting else usual


def _unpack(words: Tensor, wanted: Tensor, scheme: Scheme) -> Tensor:
    """Some of the codes in each row of int32, as uint8."""
    if scheme.format == "awq":
        wanted = wanted // 8 * 8 + _AWQ_PLACES[wanted % 8]
    octets = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    return unpack_octets(octets, simplified(wanted), scheme.bits)


def unpack_octets(octets: Tensor, wanted: Indices, bits: int) -> Tensor:
    """Some of the codes in each row of bytes, perhaps as a view. Of two codes in a byte, the low one comes first."""
    if isinstance(wanted, range):
        return (octets if bits == 8 else split_octets(octets))[:, wanted.start : wanted.stop]
    if bits == 8:
        return octets.index_select(1, wanted)
    return octets.index_select(1, wanted // 2).bitwise_right_shift_((wanted % 2 * 4).byte()).bitwise_and_(15)
