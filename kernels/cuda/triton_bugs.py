"""Patterns that some versions of Triton compile to wrong code, with no error. Numbers are Triton's issues.

They are races, or strike only some shapes, so the self-check may miss them. Kernels avoid them instead.
"""

import functools

import triton
from triton.backends.nvidia.compiler import get_ptxas


def _version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(".")[:2])


_BEFORE_3_9 = _version(triton.__version__) < (3, 9)


@functools.cache
def overwrites_operands(architecture: int) -> bool:
    """9433: on sm_90, a left operand in registers can be overwritten while its product is still running.

    The fault is in ptxas before 13.3, which Triton uses for sm_90 until 3.9 unless TRITON_PTXAS_PATH names another.
    """
    return architecture == 90 and _version(get_ptxas(architecture).version) < (13, 3)


def races_with_eight_warps(architecture: int) -> bool:
    """11047: on sm_90, four warps can refill shared memory that the other four are still multiplying."""
    return architecture == 90 and _BEFORE_3_9


def breaks_chained_products(architecture: int) -> bool:
    """10821: two products into one sum can be wrong in tiles of 64 rows or more.

    It was found on sm_103. sm_100 and sm_110 have the same tensor cores, and go through the same compiler pass.
    """
    return 100 <= architecture < 120 and _BEFORE_3_9
