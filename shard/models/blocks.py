"""The parts of a decoder's layer. Mixers and mixtures of experts have modules of their own.

A loaded part must be a dataclass of plain data, with no function in it, so that a manifest can describe it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, cast

from torch import Tensor

from phalanx.kernels.ops import Fusion, Ops, Weight
from phalanx.shard.collectives.group import Group
from phalanx.shard.models.context import StepContext

LayerInputs = Callable[[Tensor, Tensor, StepContext], None]
"""Takes token ids [T] and their embeddings [T, hidden size], and leaves inputs for layers in `StepContext.carried`."""

KEPT_ROWS = "kept rows"
"""The key in `StepContext.carried` of the rows that the residual still has, once the decoder has dropped the others."""


@dataclass(frozen=True)
class RmsNorm:
    weight: Tensor
    eps: float

    def add_and_norm(self, ops: Ops, x: Tensor | None, residual: Tensor) -> Tensor:
        return ops.add_norm(x, residual, self.weight, self.eps)


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float

    def add_and_norm(self, ops: Ops, x: Tensor | None, residual: Tensor) -> Tensor:
        return ops.add_layer_norm(x, residual, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class NoNorm:
    def add_and_norm(self, ops: Ops, x: Tensor | None, residual: Tensor) -> Tensor:
        if x is not None:
            ops.add(x, residual)
        return residual


Norm = RmsNorm | LayerNorm | NoNorm


@dataclass(frozen=True)
class ReducedProjection:
    """Each rank holds the columns for its own inputs, and the ranks add their terms.

    The last bits of the sum depend on the number of ranks.
    """

    weights: Sequence[Weight]
    """One for each part of the input."""

    def forward(self, parts: Sequence[Tensor], context: StepContext) -> Tensor:
        return self.join(self.term(parts, context), context.group)

    def term(self, parts: Sequence[Tensor], context: StepContext) -> Tensor:
        ops = context.ops
        total, *terms = (context.linear(part, weight) for part, weight in zip(parts, self.weights, strict=True))
        for term in terms:
            ops.add(term, total)
        return total

    def join(self, term: Tensor, group: Group) -> Tensor:
        return group.all_reduce(term)

    def gathered(self, group: Group) -> "GatheredProjection | None":
        """A lone rank's projection is of both kinds."""
        first, *others = self.weights
        return None if group.size > 1 or others else GatheredProjection(first, [first.columns], [first.rows])


@dataclass(frozen=True)
class GatheredProjection:
    """Each rank holds whole rows, and gets every rank's inputs. So each output is summed just as on one shard."""

    weight: Weight
    inputs: Sequence[int]
    outputs: Sequence[int]
    """Each rank's share of the input's width and of the output's."""

    def forward(self, parts: Sequence[Tensor], context: StepContext) -> Tensor:
        return self.join(self.term(parts, context), context.group)

    def term(self, parts: Sequence[Tensor], context: StepContext) -> Tensor:
        group = context.group
        # A rank that only repeats another's head has nothing to give.
        whole = group.all_gather(parts if self.inputs[group.rank] else [parts[0][:, :0]], self.inputs)
        return context.linear(whole, self.weight)

    def join(self, term: Tensor, group: Group) -> Tensor:
        return group.all_gather([term], self.outputs)

    def gathered(self, group: Group) -> "GatheredProjection":
        return self

    def can_fuse(self, fusion: Fusion, tokens: int, group: Group) -> bool:
        """Every rank gives the same answer."""
        if not (fusion.takes(self.weight) and all(map(fusion.is_aligned, self.inputs)) and all(self.outputs)):
            return False
        return group.has_boards(tokens * max(fusion.operand_words(self.weight.columns), sum(self.outputs)))

    def fused(self, fusion: Fusion, tokens: int, context: StepContext, fill: Callable[[Tensor], None]) -> Tensor:
        """Like `forward`, with no copies: `fill` writes this rank's inputs where every rank will read them.

        The result is shared too. It must not be changed, and must be read before the next call.
        """
        group = context.group

        def memory(board: int, words: int) -> Tensor:
            shared = group.board(board, tokens, words)
            return fusion.empty(tokens, words) if shared is None else shared

        def own(whole: Tensor, widths: Sequence[int]) -> Tensor:
            return whole if group.size == 1 else whole.narrow(1, sum(widths[: group.rank]), widths[group.rank])

        whole = fusion.operand(memory(0, fusion.operand_words(self.weight.columns)), self.weight.columns)
        fill(part := own(whole, self.inputs))
        group.publish(part, whole)
        out = memory(1, sum(self.outputs))
        group.publish(context.fused_linear(fusion, whole, self.weight, own(out, self.outputs)), out)
        return out


Projection = ReducedProjection | GatheredProjection
"""The last matrix of a mixer or an MLP. Its inputs are spread over the ranks, and every rank gets its whole output.

`term` is one rank's part of that output. The terms of several projections can be added, and then need only one `join`.
"""


@dataclass(frozen=True)
class Activation:
    op: str
    settings: tuple[float, ...]

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        activated: Tensor = getattr(ops, self.op)(x, *self.settings)
        return activated


@dataclass(frozen=True)
class Mlp:
    up: Weight
    activate: Activation
    down: Projection

    def forward(self, x: Tensor, context: StepContext) -> Tensor:
        return self.down.join(self.term(x, context), context.group)

    def term(self, x: Tensor, context: StepContext) -> Tensor:
        return self.down.term([self.activate(context.ops, context.linear(x, self.up))], context)

    def fusing_projection(self, fusion: Fusion) -> Projection | None:
        return self.down if fusion.takes(self.up) and fusion.has_gate(self.activate.op) else None

    def fill(self, fusion: Fusion, x: Tensor, context: StepContext, out: Tensor) -> None:
        fusion.gate(x, self.up, self.activate.op, out, context.term_for(self.up))


class SublayerBody(Protocol):
    """A mixer, an MLP or a mixture of experts."""

    def forward(self, x: Tensor, context: StepContext) -> Tensor: ...


class FusibleBody(Protocol):
    """A body that may do without float32 copies of its products' inputs."""

    def fusing_projection(self, fusion: Fusion) -> Projection | None:
        """Its last matrix, if `fill` can stand for all that comes before. Every rank gives the same answer."""

    def fill(self, fusion: Fusion, x: Tensor, context: StepContext, out: Tensor) -> None:
        """From the operand x, writes this rank's columns of that matrix's operand."""


@dataclass(frozen=True)
class Sublayer:
    """A layer's mixer or its MLP, with the norms around it."""

    norm: Norm
    body: SublayerBody
    after_norm: Norm
    scale: float

    def forward(self, x: Tensor | None, residual: Tensor, context: StepContext) -> Tensor:
        """Adds x, the previous sublayer's output, to the residual in place. Returns this sublayer's output.

        The ranks may share that output, so a caller only reads it, and does so before the next sublayer's body runs.
        """
        ops, x = context.ops, self._norm_and_body(x, residual, context)
        x = self.after_norm.add_and_norm(ops, None, x)
        if self.scale != 1:
            ops.scale(x, self.scale)
        return x

    @property
    def _changes_output(self) -> bool:
        """Whether the body's output may be changed in place."""
        return self.scale != 1

    def _norm_and_body(self, x: Tensor | None, residual: Tensor, context: StepContext) -> Tensor:
        group, fusion, norm, tokens = context.group, context.ops.fusion, self.norm, len(residual)
        if fusion and isinstance(norm, RmsNorm) and hasattr(self.body, "fusing_projection"):
            projection = (body := cast(FusibleBody, self.body)).fusing_projection(fusion)
            last = projection.gathered(group) if projection else None
            if last and last.can_fuse(fusion, tokens, group) and (group.size == 1 or not self._changes_output):
                x = fusion.add_norm(x, residual, norm.weight, norm.eps)
                return last.fused(fusion, tokens, context, partial(body.fill, fusion, x, context))
        return self.body.forward(norm.add_and_norm(context.ops, x, residual), context)
