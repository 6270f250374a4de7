"""The sizes of what the CPU kernels pack, from shapes alone. Packing uses them, and so does a plan of memory."""

PANEL_ROWS = 16
"""Weight rows and cached heads are padded to a multiple of this, as in csrc/element.h."""

_HEADER_BYTES = {"int4": 4, "int8": 4, "float4": 1, "float8": 4, "row_float4": 1, "row_float8": 0}
"""For the scale and the zero of one row's group, as in csrc/codes.h."""
_ROW_SCALE_BYTES = 4


def padded(size: int) -> int:
    return -(-size // PANEL_ROWS) * PANEL_ROWS


def dense_elements(rows: int, columns: int) -> int:
    return padded(rows) * (columns + columns % 2)


def heads_elements(heads: int, rows: int, columns: int) -> int:
    return heads * dense_elements(rows, columns)


def coding_of(bits: int, is_float: bool, has_row_scales: bool) -> str:
    """As in the names of kernels."""
    return f"{'row_' if has_row_scales else ''}{'float' if is_float else 'int'}{bits}"


def quantized_bytes(coding: str, rows: int, groups: int, group_size: int) -> int:
    """With any row scales, and without a bias or sources."""
    group_bytes = _HEADER_BYTES[coding] + group_size * int(coding[-1]) // 8
    return padded(rows) * (groups * group_bytes + _ROW_SCALE_BYTES * coding.startswith("row_"))
