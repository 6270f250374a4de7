"""The layouts of FP8, NVFP4, MXFP4 and compressed-tensors checkpoints, all of which keep a matrix as [rows, columns].

| Codes                                    | Scales                           | Beside them                          |
| weight, E4M3                             | weight_scale(_inv)               |                                      |
| weight, int8                             | weight_scale                     | weight_zero_point, int8              |
| weight_packed, int32 [rows, columns / n] | weight_scale                     | weight_zero_point, int32 [rows / n]  |
| weight, uint8 pairs of E2M1              | weight_scale, E4M3 for each 16   | weight_scale_2                       |
| weight_packed, uint8 pairs of E2M1       | weight_scale, E4M3 for each 16   | weight_global_scale, which divides   |
| weight_packed, uint8 pairs of E2M1       | weight_scale, E8M0 for each 32   |                                      |
| blocks, uint8 [rows, G, 16], of E2M1     | scales, E8M0 for each 32         |                                      |

Every other scale multiplies, whatever its name. There is one for the tensor, for each row, for each group of a row, or
for each block. E8M0 is a uint8 for 2 ** (it - 127). A byte or a word holds its codes from the low bits up, and integers
in words have half their range added. A module's layout is told by its tensors' names and types, never by the config.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.kernels.quantized import GROUP_SIZES, MXFP4_GROUP, NVFP4_GROUP, Quantized, regroup, regroup_run
from phalanx.kernels.stored_codes import StoredCodes, expand
from phalanx.shard.weights.checkpoint import FLOAT_TYPES, INTEGER_TYPES, Checkpoint
from phalanx.shard.weights.indices import Indices, as_tensor, span_of
from phalanx.shard.weights.quantization.packed import unpack_octets
from phalanx.shard.weights.quantization.scheme import Scheme

_SCALE_TYPES = (*FLOAT_TYPES, torch.float8_e8m0fnu)


def scale_name(checkpoint: Checkpoint, name: str) -> str:
    """Empty for a matrix in none of these layouts."""
    names = (f"{name}.{part}" for part in ("weight_scale", "weight_scale_inv", "blocks"))
    return next(filter(checkpoint.has, names), "")


@dataclass(frozen=True)
class ScaledMatrix:
    """A module for which `scale_name` finds a tensor."""

    checkpoint: Checkpoint
    scheme: Scheme
    name: str

    def float4_group(self) -> int:
        """The columns that share a scale if the codes are E2M1, and otherwise 0."""
        if self._has("blocks"):
            return MXFP4_GROUP
        if self._layout(self._codes_part).dtype != torch.uint8:
            return 0
        is_mxfp4 = self._has("weight_packed") and self._layout("weight_scale").dtype == torch.uint8
        return MXFP4_GROUP if is_mxfp4 else NVFP4_GROUP

    def group_width(self, columns: int) -> int:
        """The columns that share a scale."""
        return self.float4_group() or _block(self.name, columns, self._scale_grid()[1], self.scheme.group_size)

    def scattered_groups(self, columns: int) -> Tensor | None:
        """The group of each column, if the checkpoint lists them."""
        if not self._has("weight_g_idx"):
            return None
        groups = self.checkpoint.read(f"{self.name}.weight_g_idx", (columns,), dtypes=INTEGER_TYPES).long()
        if not 0 <= groups.min() <= groups.max() < (count := self._scale_grid()[1]):
            raise ConfigError(f"{self.name}.weight_g_idx does not fit its {count} groups.")
        return groups

    def read(self, shape: tuple[int, int], rows: Indices, columns: Indices) -> Quantized:
        """The codes and the scales may be views of the file."""
        if self._has("pre_quant_scale"):
            raise ConfigError(f"{self.name} has AWQ's pre_quant_scale for its inputs, which is not supported.")
        if size := self.float4_group():
            return self._read_float4(shape, rows, columns, size)
        scales = self._scales()
        owners = as_tensor(rows) // _block(self.name, shape[0], len(scales), self.scheme.block_rows)
        if self._has("weight_packed"):
            bits = 4 if self._layout("weight_packed").shape[-1] == -(-shape[1] // 8) else 8
            codes = self._codes(shape, rows, columns, torch.int32, bits)
        elif self._layout("weight").dtype == torch.int8:
            codes, bits = expand(self._codes(shape, rows, columns, torch.int8, 8)) ^ 128, 8
        else:
            return self._read_float8(shape, rows, columns, scales.index_select(0, owners).float())
        zeros = self._zeros(scales.shape, bits)
        # All of the matrix decides, so that every rank's share has one coding.
        is_symmetric = not self._has("weight_zero_point") or bool((zeros == 2 ** (bits - 1)).all())
        zeros, scales = (part.index_select(0, owners) for part in (zeros, scales))
        matrix = self._grouped(codes, zeros, scales, shape[1], columns, bits, is_float=False)
        return replace(matrix, is_symmetric=is_symmetric)

    def _read_float8(self, shape: tuple[int, int], rows: Indices, columns: Indices, scales: Tensor) -> Quantized:
        self._check_symmetric()
        codes = self._codes(shape, rows, columns, torch.float8_e4m3fn, 8)
        zeros = torch.zeros_like(scales, dtype=torch.uint8)
        if scales.shape[1] > 1:
            return self._grouped(codes, zeros, scales, shape[1], columns, 8, is_float=True)
        matrix = self._grouped(codes, zeros, torch.ones_like(scales), shape[1], columns, 8, is_float=True)
        return replace(matrix, row_scales=scales[:, 0])

    def _read_float4(self, shape: tuple[int, int], rows: Indices, columns: Indices, size: int) -> Quantized:
        if shape[1] % size:
            raise ConfigError(f"{self.name} has 4-bit floats, and its {shape[1]} inputs are not groups of {size}.")
        self._check_symmetric()
        codes = self._codes(shape, rows, columns, torch.uint8, 4)
        name = f"{self.name}.{'scales' if self._has('blocks') else 'weight_scale'}"
        dtype = torch.float8_e4m3fn if size == NVFP4_GROUP else torch.uint8
        scales = self.checkpoint.gather(name, (shape[0], shape[1] // size), rows, dtypes=[dtype])
        zeros = scales.new_zeros((), dtype=torch.uint8).expand(scales.shape)
        scales = scales if size == NVFP4_GROUP else scales.view(torch.float8_e8m0fnu).float()
        matrix = self._grouped(codes, zeros, scales, shape[1], columns, 4, is_float=True)
        return replace(matrix, row_scales=self._tensor_scale().repeat(len(rows))) if size == NVFP4_GROUP else matrix

    def _tensor_scale(self) -> Tensor:
        """float32 [1]: what all of an NVFP4 matrix is multiplied by."""
        divides = self._has("weight_packed")
        stored = self._whole(part := "weight_global_scale" if divides else "weight_scale_2").float().flatten()
        if len(stored) != 1:
            raise ConfigError(f"{self.name}.{part} has {len(stored)} values, and NVFP4 has one for each matrix.")
        scale = stored.reciprocal() if divides else stored
        if not (scale.is_meta or (scale.isfinite() & stored.isfinite()).item()):
            raise ConfigError(f"{self.name}.{part} is {stored.item()}; the checkpoint was not calibrated properly.")
        return scale

    def _codes(
        self, shape: tuple[int, int], rows: Indices, columns: Indices, dtype: torch.dtype, bits: int
    ) -> Tensor | StoredCodes:
        """Only the stored elements that span the columns are read. Whole bytes of consecutive columns stay packed."""
        per_element = MXFP4_GROUP if (is_blocks := self._has("blocks")) else 8 * dtype.itemsize // bits
        stored_shape = shape[0], -(-shape[1] // per_element), *([MXFP4_GROUP // 2] if is_blocks else [])
        elements = span_of(columns, per_element)
        stored = self.checkpoint.gather(f"{self.name}.{self._codes_part}", stored_shape, rows, elements, dtypes=[dtype])
        first = elements.start * per_element
        wanted = range(columns.start - first, columns.stop - first) if isinstance(columns, range) else columns - first
        octets, per_byte = _octets(stored), 8 // bits
        if isinstance(wanted, range) and wanted.start % per_byte == wanted.stop % per_byte == 0:
            return StoredCodes((octets[:, wanted.start // per_byte : wanted.stop // per_byte],), bits)
        return unpack_octets(octets, wanted, bits)

    def _grouped(
        self,
        codes: Tensor | StoredCodes,
        zeros: Tensor,
        scales: Tensor,
        all_columns: int,
        columns: Indices,
        bits: int,
        is_float: bool,
    ) -> Quantized:
        """`zeros` and `scales` are for the rows of `codes`, and for all of the matrix's groups."""
        sizes = (NVFP4_GROUP,) if scales.dtype == torch.float8_e4m3fn else GROUP_SIZES
        if (groups := self.scattered_groups(all_columns)) is not None:
            return regroup(codes, zeros, scales, groups[as_tensor(columns)], bits, is_float, sizes)
        width = self.group_width(all_columns)
        if isinstance(columns, range):
            return regroup_run(codes, zeros, scales, columns, width, bits, is_float, sizes)
        return regroup(codes, zeros, scales, columns // width, bits, is_float, sizes)

    def _scale_grid(self) -> tuple[int, int]:
        """ModelOpt's blocks have scales of [rows, 1, columns, 1]."""
        match shape := tuple(self.checkpoint.layout(name := scale_name(self.checkpoint, self.name)).shape):
            case ():
                return 1, 1
            case (rows,) if rows:
                return rows, 1
            case (rows, columns) | (rows, 1, columns, 1) if rows and columns:
                return rows, columns
        raise ConfigError(f"{name} has shape {list(shape)}, which is not that of any supported scales.")

    def _scales(self) -> Tensor:
        name = scale_name(self.checkpoint, self.name)
        stored = self.checkpoint.read(name, tuple(self.checkpoint.layout(name).shape), dtypes=_SCALE_TYPES)
        return (stored.float() if stored.itemsize == 1 else stored).reshape(self._scale_grid())

    def _zeros(self, grid: tuple[int, ...], bits: int) -> Tensor:
        zeros = torch.tensor(2 ** (bits - 1), dtype=torch.uint8).expand(grid)
        if not self._has("weight_zero_point"):
            return zeros
        stored = self._whole("weight_zero_point")
        stored = stored if stored.dim() == 2 else stored.reshape(-1, 1)
        if stored.dtype == torch.int32:
            return unpack_octets(_octets(stored.T), range(grid[0]), bits).T
        return (zeros + stored.long()).byte()

    def _check_symmetric(self) -> None:
        if self._has("weight_zero_point") and self._whole("weight_zero_point").float().any():
            raise ConfigError(f"{self.name} has floats with a weight_zero_point that is not 0, which is not supported.")

    @property
    def _codes_part(self) -> str:
        return next(filter(self._has, ("blocks", "weight_packed")), "weight")

    def _has(self, part: str) -> bool:
        return self.checkpoint.has(f"{self.name}.{part}")

    def _layout(self, part: str) -> Tensor:
        return self.checkpoint.layout(f"{self.name}.{part}")

    def _whole(self, part: str) -> Tensor:
        layout = self._layout(part)
        return self.checkpoint.read(f"{self.name}.{part}", tuple(layout.shape), dtypes=[layout.dtype])


def _octets(stored: Tensor) -> Tensor:
    """Each row's bytes. They are viewed flat first, since a dimension of length 1 may have any stride."""
    if stored.dim() == 2 and stored.itemsize == 1:
        return stored.view(torch.uint8)
    width = stored.shape[1:].numel() * stored.itemsize
    return stored.contiguous().view(-1).view(torch.uint8).view(len(stored), width)


def _block(name: str, length: int, count: int, given: int) -> int:
    """How many rows or columns share each of `count` scales."""
    if given > 0 and -(-length // given) == count:
        return given
    if length % count:
        raise ConfigError(
            f"{name} has {count} scales for {length} rows or columns, which config.json does not explain."
        )
    return length // count
