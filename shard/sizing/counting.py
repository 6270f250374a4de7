"""A back end that only counts. It learns each size by having a real back end pack a few rows."""

import types
from collections.abc import Callable, Hashable, Iterable, Mapping

import torch
from torch import Tensor

from phalanx.kernels.cuda.products.quantized_weight import pack_weight
from phalanx.kernels.experts import Experts
from phalanx.kernels.latent import HeadMatrices
from phalanx.kernels.ops import Ops, Weight
from phalanx.kernels.quantized import Quantized
from phalanx.kernels.reference import ReferenceOps
from phalanx.kernels.safe_linear import keep_codes
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.sizing.imagined import map_rows
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.matrices import Matrix
from phalanx.shard.weights.quantization.mixed import coding_of

_HOST, _META = torch.device("cpu"), torch.device("meta")
_PANEL_ROWS, _TILE_ROWS = 16, 128
"""Back ends pad rows to a multiple that divides the first of these, or for a GPU's integer codes the second."""
_GPU_DEPTH = 64
_NOT_HELD = Ops, Checkpoint, type, types.ModuleType, str, int, float


def held_bytes(holder: object, apart_from: Iterable[Tensor] = ()) -> int:
    """The memory of every tensor that can be reached from `holder`, except through a back end or a checkpoint."""
    storages = {id(storage): storage for storage in (tensor.untyped_storage() for tensor in apart_from)}
    total, seen, pending = 0, {}, [holder]
    while pending:
        if id(found := pending.pop()) in seen or isinstance(found, _NOT_HELD):
            continue
        seen[id(found)] = found
        if isinstance(found, Tensor):
            if id(storage := found.untyped_storage()) not in storages:
                storages[id(storage)] = storage
                total += storage.nbytes()
        elif isinstance(found, Mapping | list | tuple):
            pending += found.values() if isinstance(found, Mapping) else found
        elif isinstance(found, types.FunctionType):
            pending += [cell.cell_contents for cell in found.__closure__ or ()]
        else:
            pending += getattr(found, "__dict__", {}).values()
    return total


class GpuPacking(ReferenceOps):
    """Packs on the host as `CudaOps` does on a GPU."""

    def pack_quantized(self, matrix: Quantized, bias: Tensor | None = None) -> Weight:
        if matrix.is_float:
            return self.pack_expert(matrix, bias)
        return pack_weight(matrix, None if bias is None else self.vector(bias), self.device, _GPU_DEPTH)

    def pack_expert(self, matrix: Matrix, bias: Tensor | None = None) -> Weight:
        if isinstance(matrix, Quantized):
            return keep_codes(matrix, None if bias is None else self.vector(bias), self.device)
        return self.pack(matrix, bias)


def _open_packer(wanted: pb.Slice) -> Ops:
    dtype = getattr(torch, wanted.dtype)
    if wanted.reference_kernels or wanted.gpu:
        return (ReferenceOps if wanted.reference_kernels else GpuPacking)(_HOST, dtype)
    from phalanx.kernels.cpu.ops import CpuOps

    # Only its values tell whether a matrix can be compact, so this counts the most that it can take.
    return CpuOps(dtype, 1, instruction_set=wanted.instruction_set, compacts=False)


class CountingOps(ReferenceOps):
    """What it packs is a meta tensor with as many bytes as the slice's back end would hold."""

    def __init__(self, wanted: pb.Slice) -> None:
        self._packer = _open_packer(wanted)
        super().__init__(_META, self._packer.dtype, wanted.fp8_cache)
        self.activation_dtype = self._packer.activation_dtype
        self.on_gpu = bool(wanted.gpu)
        self._sample_bytes: dict[Hashable, int] = {}

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        return self._count(self._packer.pack, matrix, bias)

    def pack_table(self, matrix: Tensor) -> Weight:
        return self._count(self._pack_table, matrix, None)

    def pack_quantized(self, matrix: Quantized, bias: Tensor | None = None) -> Weight:
        period = _TILE_ROWS if self.on_gpu and not matrix.is_float else _PANEL_ROWS
        return self._count(self._packer.pack_quantized, matrix, bias, period)

    def pack_experts(self, shares: Iterable[tuple[Matrix, Tensor | None]], count: int) -> Experts:
        """Takes any number of shares, all alike."""
        *_, (matrix, bias) = shares
        one = self._count(self._packer.pack_expert, matrix, bias)
        bank = one.data.new_empty(count, len(one.data))
        return Experts([Weight(bank[0], None, one.rows, one.columns)] * count, bank[:0])

    def pack_heads(self, matrices: Tensor) -> HeadMatrices:
        heads, rows, columns = matrices.shape
        if (key := (rows, columns)) not in self._sample_bytes:
            self._sample_bytes[key] = held_bytes(self._packer.pack_heads(torch.zeros(1, rows, columns)))
        return HeadMatrices(_bytes(heads * self._sample_bytes[key]), heads, rows, columns)

    def _pack_table(self, matrix: Tensor, bias: None) -> Weight:
        return self._packer.pack_table(matrix)

    def _count(
        self, pack: Callable[..., Weight], matrix: Matrix, bias: Tensor | None, period: int = _PANEL_ROWS
    ) -> Weight:
        """Each further `period` rows take the same bytes."""
        rows, columns = (matrix.rows, matrix.columns) if isinstance(matrix, Quantized) else matrix.shape

        def sample_bytes(height: int) -> int:
            if (key := (pack.__name__, coding_of(matrix), height, columns, bias is None)) not in self._sample_bytes:
                sample = map_rows(matrix, lambda part: torch.ones(height, *part.shape[1:], dtype=part.dtype))
                self._sample_bytes[key] = held_bytes(pack(sample, None if bias is None else torch.ones(height)))
            return self._sample_bytes[key]

        periods = max(rows - 1, 0) // period
        size = sample_bytes(first := rows - periods * period)
        size += periods and periods * (sample_bytes(first + period) - size)
        return Weight(_bytes(size), None, rows, columns)


def _bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device=_META)
