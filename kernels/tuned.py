"""The base of the fast back ends, any part of which can be replaced by a safe one.

A *path* names such a part: an op (`add_norm`), or one kernel or tile of an op (`attention:decode`).
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from phalanx.kernels.ops import Weight
from phalanx.kernels.quantized import Quantized
from phalanx.kernels.reference import ReferenceOps
from phalanx.kernels.safe_linear import Codes, keep_codes, linear_in_pieces
from phalanx.kernels.tuning.menus import Menus

Method = TypeVar("Method", bound=Callable[..., Any])


class KernelsUnavailable(RuntimeError):
    """A back end cannot be built or loaded here. The message says why."""


def unless_avoided(path: str) -> Callable[[Method], Method]:
    """Runs the method of the same name in `TunedOps` instead, if the path is avoided."""

    def decorate(tuned: Method) -> Method:
        safe = getattr(TunedOps, tuned.__name__)

        @functools.wraps(tuned)
        def choose(self: TunedOps, *arguments: Any, **options: Any) -> Any:
            return (safe if path in self.avoided else tuned)(self, *arguments, **options)

        return cast(Method, choose)

    return decorate


class TunedOps(ReferenceOps):
    """The methods of this class are the safe paths, which a subclass overrides with fast kernels."""

    attention_paths: Mapping[str, str]
    """The path behind rope_store, decode, prefill and copy. Ops that share a private layout share a path."""
    exact_paths: Collection[str] = (
        "embed",
        "add",
        "take_rows",
        "pool_rows",
        "join_columns",
        "mix_experts",
        "squared_relu",
        "gated_convolve",
        "rope_store",
        "rotate",
        "store_vectors",
        "scale_choices",
        "copy_kv",
        "sample",
        "replay",
        "fusion",
    )
    """The ops whose safe paths give a row the same bits in any batch. torch's sums and products do not."""
    ops_with_menus: Collection[str] = (
        *("linear", "float_linear", "expert_linear", "attention", "latent_attention"),
        *("select_slots", "head_linear", "delta_rule", "selective_scan", "add_low_rank"),
    )
    """The ops that the chooser runs."""
    expert_loads: Sequence[int] = ()
    """Mean choices for each expert that reach the larger tiles of `expert_linear`, if it has any."""
    compiles = True
    """Whether a candidate's first call is slow, so that it must come before any request."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        activation_dtype: torch.dtype,
        avoided: Collection[str],
        fp8_cache: bool = False,
    ) -> None:
        super().__init__(device, dtype, fp8_cache)
        self.activation_dtype = activation_dtype
        self.avoided = set(avoided)
        """Weights and caches are laid out for the paths that were in use when they were made."""
        self.menus = Menus(self.avoided)
        self.fp8_inputs = False
        """Whether the checkpoint was made for FP8 activations, so that its FP8 products may round theirs."""
        self.unbuilt: dict[str, str] = {}
        """The paths that did not compile or load, each with the reason."""

    def product_paths(self, weight: Weight) -> Mapping[str, Sequence[int]]:
        """Each path that `linear` can take with this weight, and counts of tokens that reach all of its code."""
        raise NotImplementedError

    def pack_quantized(self, matrix: Quantized, bias: Tensor | None = None) -> Weight:
        return keep_codes(matrix, None if bias is None else self.vector(bias), self.device)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        if isinstance(weight, Codes) or weight.data.dtype != x.dtype:
            return linear_in_pieces(x, weight)
        return super().linear(x, weight)
