"""Checks candidates on one call: a sample of each result against the reference, and all of it against the default."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from phalanx.kernels.checks.judge import Disagreement
from phalanx.kernels.tuned import TunedOps
from phalanx.kernels.tuning.menus import Candidate, Case
from phalanx.kernels.tuning.workload import OpCall

_TOLERANCE, _FP8_TOLERANCE = 0.03, 0.06
"""How far a row may be from the default's, as a share of its norm."""
_VALUES_AT_ONCE = 1 << 24


class WrongDefault(Exception):
    """The kernel that serves when nothing else is chosen is wrong. No choice can mend that, only a safe path."""

    def __init__(self, case: Case, paths: Collection[str], fault: str) -> None:
        super().__init__(f"{fault}, in {case}")
        self.paths = paths
        """The self-check's paths that answer for that kernel."""


class Examiner:
    def __init__(self, ops: TunedOps, case: Case, call: OpCall, is_exact: bool, paths: Collection[str]) -> None:
        """Runs the default, and raises WrongDefault with `paths` if it differs from the reference.

        With `is_exact`, every candidate must give the default's bits, alone and in a batch.
        """
        self.default = ops.menus.offers[case][0]
        self._ops, self._case, self._call, self._is_exact, self._paths = ops, case, call, is_exact, paths
        self._standard = [part.clone() for part in self._outputs(self.default)]
        try:
            call.check(self._standard[0], self.default.rounds_inputs)
        except Disagreement as error:
            raise WrongDefault(case, paths, f"{error}, with {len(self._standard[0])} rows") from None

    def forced(self, candidate: Candidate) -> Callable[[], Tensor]:
        def run() -> Tensor:
            with self._ops.menus.forcing(candidate, self._case):
                return self._call.run()

        return run

    def check(self, candidate: Candidate) -> None:
        """Raises Disagreement."""
        outputs = self._outputs(candidate)
        if outputs[0].shape != self._standard[0].shape or outputs[0].dtype != self._standard[0].dtype:
            raise Disagreement(f"its result is {outputs[0].dtype} {list(outputs[0].shape)}, unlike the default's")
        self._call.check(outputs[0], candidate.rounds_inputs)
        self.compare(candidate, *outputs)
        if self._is_exact and self._call.last_alone:
            with self._ops.menus.forcing(candidate, self._case):
                alone = self._call.last_alone()
            if not _has_same_bits(alone, outputs[0][-len(alone) :]):
                raise Disagreement("a token gets other bits alone than in a batch")

    def compare(self, candidate: Candidate, *outputs: Tensor) -> None:
        """With the default's result, and with what the default stored if a second output is given."""
        rounds = candidate.rounds_inputs or self.default.rounds_inputs
        for actual, expected in zip(outputs, self._standard, strict=False):
            if self._is_exact or not expected.is_floating_point():
                if _has_same_bits(actual, expected):
                    continue
                fault = "its bits differ from the default's"
            elif _is_close(actual.flatten(1), expected.flatten(1), _FP8_TOLERANCE if rounds else _TOLERANCE):
                continue
            else:
                fault = "its result differs from the default's"
            if candidate is self.default:
                raise WrongDefault(
                    self._case, self._paths, f"two runs with {len(expected)} rows gave different results"
                )
            raise Disagreement(fault)

    def _outputs(self, candidate: Candidate) -> list[Tensor]:
        if (stored := self._call.stored) is None:
            return [self.forced(candidate)()]
        stored.fill_(torch.nan)
        return [self.forced(candidate)(), stored]


def _has_same_bits(actual: Tensor, expected: Tensor) -> bool:
    return torch.equal(actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Goes a piece at a time, because a long prefill's result in float32 could take gigabytes."""
    height = max(_VALUES_AT_ONCE // expected.shape[1], 1)
    for ours, theirs in zip(actual.split(height), expected.split(height), strict=True):
        # NaN fails, unless the weights themselves call for no finite result.
        skipped = ~theirs.isfinite()
        found, wanted = (part.masked_fill(skipped, 0).float() for part in (ours, theirs))
        # A row that happens to be near zero still has the usual rounding errors.
        norms = wanted.norm(dim=1)
        if not ((found - wanted).norm(dim=1) <= tolerance * (norms + norms.mean())).all():
            return False
    return True
