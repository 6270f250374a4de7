"""Inputs for a trial, and the judging of its result."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from phalanx.kernels.reference import ReferenceOps
from phalanx.kernels.tuned import TunedOps

_ROUNDINGS = 4
_LEAST_TOLERANCE = 4e-3
"""Some images have cuBLAS multiply float32 as TF32, which is as coarse as float16."""


class Disagreement(Exception):
    """A result is further from the reference than rounding explains."""


class Judge:
    """The reference runs on the host, so that it shares no fault with the device."""

    def __init__(self, ops: TunedOps) -> None:
        self.ops = ops
        self.reference = ReferenceOps(torch.device("cpu"), torch.float32, ops.cache_dtype != ops.dtype)
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        """float32 on the host, with values that the model's type holds exactly."""
        return torch.randn(shape, generator=self.generator).to(self.ops.dtype).float()

    def product_input(self, tokens: int, columns: int) -> Tensor:
        """Like `random`. Where a product may round its input to FP8, these values survive that rounding exactly."""
        x = self.random(tokens, columns)
        if self.ops.fp8_inputs:
            x = (128 * x).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 128
            # Every scale is then 1/128, whether it is a token's or a group's.
            x[:, ::128] = 3.5
        return x

    def coarse(self, *shape: int) -> Tensor:
        """Like `random`, in quarters up to 4. Their products with a coarse table of cosines fit any type exactly."""
        return (4 * self.random(*shape)).round().clamp(-16, 16) / 4

    def cos_sin(self, positions: int, size: int) -> Tensor:
        """In eighths, so that every back end gets the same keys, with or without FMA, and however it rounds them."""
        angles = 3 * self.random(positions, size // 2)
        return (8 * torch.cat([angles.cos(), angles.sin()], 1)).round() / 8

    def cache_scale(self, scale: float) -> float:
        """Only an E4M3 cache has scales."""
        return scale if self.ops.cache_dtype == torch.float8_e4m3fn else 1

    def activation(self, values: Tensor) -> Tensor:
        return values.to(self.ops.device, self.ops.activation_dtype, copy=True)

    def moved(self, fields: Any) -> Any:
        """A dataclass, with its tensors on the device."""
        tensors = {name: value for name, value in vars(fields).items() if isinstance(value, Tensor)}
        return dataclasses.replace(fields, **{name: value.to(self.ops.device) for name, value in tensors.items()})

    def compare(
        self,
        actual: Tensor,
        expected: Tensor,
        scale: Tensor | None = None,
        dtype: torch.dtype | None = None,
        slack: float = 0,
    ) -> None:
        """`scale` is the usual size of each result, and `dtype` the narrowest type on the way to it.

        `slack` is the least tolerance, for a kernel that rounds its inputs further.
        """
        if actual.shape != expected.shape:
            raise Disagreement(f"its result has the shape {list(actual.shape)}, not {list(expected.shape)}")
        tolerance = max(_ROUNDINGS * torch.finfo(dtype or self.ops.activation_dtype).eps, _LEAST_TOLERANCE, slack)
        if scale is None:
            # One NaN in the weights must not make the tolerance of its whole row NaN.
            scale = expected.nan_to_num(0, 0, 0).square().mean(-1, keepdim=True).sqrt()
        found = actual.cpu().float()
        # Written so that NaN fails, unless the weights themselves call for no finite result.
        close = (found - expected).abs() <= tolerance * (expected.abs() + scale)
        if not close.all() and (wrong := ~close & expected.to(actual.dtype).float().isfinite()).any():
            raise Disagreement(
                f"{int(wrong.sum()):,} of {wrong.numel():,} results differ from the reference, "
                f"such as {float(found[wrong][0]):.4g} for {float(expected[wrong][0]):.4g}"
            )
