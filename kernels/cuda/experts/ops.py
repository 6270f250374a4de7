"""The ops of a mixture of experts."""

from collections.abc import Iterable

import torch
from torch import Tensor

from phalanx.kernels.cuda.base import ACTIVATION_THREADS, WARP, CudaBase
from phalanx.kernels.cuda.experts.bank import ExpertBank, stack
from phalanx.kernels.cuda.experts.menu import TRIAL_LOADS, ExpertMenu
from phalanx.kernels.experts import SCORINGS, BiasedScoring, Experts, Routing, Scoring, sort_choices
from phalanx.kernels.ops import Weight
from phalanx.kernels.quantized import Quantized
from phalanx.kernels.safe_linear import keep_codes
from phalanx.kernels.tuned import unless_avoided
from phalanx.kernels.tuning.menus import Candidate, Case

READ_ON_HOST = frozenset({"expert_linear"})
"""The paths whose safe versions read lengths on the host."""
_MAX_SORTED_CHOICES = 16384
"""Enough for every step that a graph holds."""
_SORT_THREADS = 512


class CudaExperts(CudaBase):
    expert_loads = TRIAL_LOADS

    def pack_expert(self, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        if isinstance(matrix, Quantized):
            return keep_codes(matrix, None if bias is None else self.vector(bias), self.device)
        return self.pack(matrix, bias)

    def pack_experts(self, shares: Iterable[tuple[Tensor | Quantized, Tensor | None]], count: int) -> Experts:
        return stack((self.pack_expert(matrix, bias) for matrix, bias in shares), count)

    def join_experts(self, weights: list[Weight]) -> Experts:
        return stack(weights, len(weights))

    @unless_avoided("route")
    def route(self, logits: Tensor, choices: int, scoring: Scoring) -> Routing:
        tokens, count = logits.shape
        experts, weights = (logits.new_empty(tokens, choices, dtype=kind) for kind in (torch.int32, torch.float32))
        arguments = experts, weights, logits, count, choices, SCORINGS.index(scoring)
        self._context.launch("route", (tokens, 1), WARP, *arguments)
        return self._sort_choices(experts, weights, count)

    @unless_avoided("route_biased")
    def route_biased(self, logits: Tensor, choices: int, scoring: BiasedScoring) -> Routing:
        tokens, count = logits.shape
        experts, weights = (logits.new_empty(tokens, choices, dtype=kind) for kind in (torch.int32, torch.float32))
        tensors = experts, weights, logits, scoring.bias, logits.new_empty(tokens, count + scoring.groups)
        settings = scoring.groups, scoring.kept_groups, int(scoring.renormalises), float(scoring.factor)
        self._load_and_launch("route_biased", (tokens, 1), WARP, *tensors, count, choices, *settings)
        return self._sort_choices(experts, weights, count)

    @unless_avoided("scale_choices")
    def scale_choices(self, routing: Routing, scales: Tensor) -> None:
        count = routing.weights.numel()
        arguments = routing.weights, routing.experts, scales, count
        self._load_and_launch("scale_choices", (-(-count // ACTIVATION_THREADS), 1), ACTIVATION_THREADS, *arguments)

    @unless_avoided("expert_linear")
    def expert_linear(self, x: Tensor, experts: Experts, routing: Routing) -> Tensor:
        assert isinstance(experts, ExpertBank)
        self._context.activate()
        tokens, choices = routing.experts.shape
        case = Case("expert_linear", f"{choices} of {len(experts.weights)} {experts}")
        return self.menus.pick(case, tokens, lambda: self._offer_experts(experts, choices)).run(x, experts, routing)

    @unless_avoided("mix_experts")
    def mix_experts(self, x: Tensor, routing: Routing) -> Tensor:
        tokens, choices = routing.weights.shape
        return self._activation("mix_experts", x, x.shape[1], routing.weights, choices, tokens=tokens)

    def _offer_experts(self, bank: ExpertBank, choices: int) -> list[Candidate]:
        rounding = self.round_to_fp8 if self.rounds_to_fp8 else None
        menu = ExpertMenu(self.dtype, self._architecture, self._multiprocessors, self.deterministic, rounding)
        return menu.offer(bank, choices)

    def _sort_choices(self, experts: Tensor, weights: Tensor, count: int) -> Routing:
        if (choices := experts.numel()) > _MAX_SORTED_CHOICES:
            return sort_choices(experts, weights, count)
        order, starts = experts.new_empty(choices), experts.new_empty(count + 1)
        threads = min(max(-(-choices // WARP), 1) * WARP, _SORT_THREADS)
        self._load_and_launch("sort_choices", (count + 1, 1), threads, order, starts, experts, choices)
        return Routing(experts, weights, order, starts)
