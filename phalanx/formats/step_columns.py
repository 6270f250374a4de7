"""The sampling settings in a step: one packed column for each, with a value for every sampled row.

The scheduler packs the columns, and a shard's sampler and warm-up steps use the same table.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from phalanx.formats.sampling_options import SamplingOptions
from phalanx.protos import MAX_LOGPROBS, as_int64

_HOTTEST = 1e30
"""A temperature that is still finite as a float32."""


class StepColumn(NamedTuple):
    name: str
    """The field of `StepRequest` in shard.proto, and of `SamplingTensors` if the kernels read the column."""
    dtype: str
    warmup: float
    """The value in a warm-up step, which must take the sampler's costly paths."""
    value: Callable[[SamplingOptions, int], float]
    """From a request's options and its seed."""


COLUMNS = (
    StepColumn("temperatures", "<f4", 1, lambda given, _: 0 if given.is_greedy else min(given.temperature, _HOTTEST)),
    StepColumn("top_ks", "<i4", 0, lambda given, _: min(max(given.top_k, 0), 2**31 - 1)),
    StepColumn("top_ps", "<f4", 1, lambda given, _: given.top_p),
    StepColumn("min_ps", "<f4", 0, lambda given, _: given.min_p),
    StepColumn("logprobs", "<i4", MAX_LOGPROBS, lambda given, _: -1 if given.logprobs is None else given.logprobs),
    StepColumn("seeds", "<i8", 0, lambda _, seed: as_int64(seed)),
)

_CODES = "".join({"<f4": "f", "<i4": "i", "<i8": "q"}[column.dtype] for column in COLUMNS)
# Each value is aligned to its size and each row to 8 bytes, so that a column is a strided view of joined rows.
_ROW = struct.Struct(f"{_CODES}0q")


def _stride(index: int) -> slice:
    size = struct.calcsize(_CODES[index])
    return slice(struct.calcsize(_CODES[: index + 1]) // size - 1, None, _ROW.size // size)


ROW_SLICES: list[tuple[str, Any, slice]] = [(c.name, _CODES[i], _stride(i)) for i, c in enumerate(COLUMNS)]
"""For each column: its name, the format to cast a memoryview of joined rows to, and its slice of that view."""


def pack_row(options: SamplingOptions, seed: int) -> bytes:
    """A sequence's row is packed once, so that a step only has to join rows and slice out the columns."""
    return _ROW.pack(*[column.value(options, seed) for column in COLUMNS])
