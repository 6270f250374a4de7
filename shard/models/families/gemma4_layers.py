"""What Gemma 4 adds to a layer: experts beside the dense MLP, a per-layer input, and a factor for the residual."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.ops import Ops, Weight
from phalanx.shard.models.architecture import MixtureShape
from phalanx.shard.models.blocks import KEPT_ROWS, Mlp, NoNorm, Norm, RmsNorm, Sublayer
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.load import WeightReader
from phalanx.shard.models.mixture import Mixture
from phalanx.shard.weights.matrices import ALIGNMENT
from phalanx.shard.weights.partition import split


@dataclass(frozen=True)
class ExpertsBesideMlp(Mixture):
    """`forward` takes the residual itself, because the MLP, the router and the experts each have a norm of it."""

    shared: Mlp
    mlp_norms: tuple[Norm, Norm]
    expert_norms: tuple[Norm, Norm]
    """For both: the norm of the branch's input, and the norm of its output."""
    router_norm: RmsNorm
    expert_scales: Tensor  # float32 [experts]

    def forward(self, x: Tensor, context: StepContext) -> Tensor:
        ops, group, bank = context.ops, context.group, self.routed.bank
        ops.scale(for_router := _normed(ops, self.router_norm, x), x.shape[1] ** -0.5)
        routing = self.routed.router.forward(ops, for_router)
        ops.scale_choices(routing, self.expert_scales)
        # A norm needs a branch's whole output, so the branches cannot share an exchange.
        routed = bank.join(bank.term(ops, _normed(ops, self.expert_norms[0], x), routing, group), group)
        total = _normed(ops, self.expert_norms[1], routed)
        dense = self.shared.forward(_normed(ops, self.mlp_norms[0], x), context)
        ops.add(_normed(ops, self.mlp_norms[1], dense), total)
        return total


@dataclass(frozen=True)
class InputGate:
    """Lets a layer's own input into the residual. The matrices are small, so every rank holds them whole."""

    layer: int
    gate: Weight
    widen: Weight
    norm: Norm

    def forward(self, residual: Tensor, context: StepContext) -> Tensor:
        ops, layer_input = context.ops, context.carried.pop(_input_key(self.layer))
        if KEPT_ROWS in context.carried:
            layer_input = ops.take_rows(layer_input, context.carried[KEPT_ROWS])
        gated = ops.gelu_gate(ops.join_columns(context.linear(residual, self.gate), layer_input))
        return _normed(ops, self.norm, context.linear(gated, self.widen))


@dataclass(frozen=True)
class ClosingSublayer(Sublayer):
    """A layer's MLP, and all that follows it."""

    input_gate: InputGate | None
    layer_scalar: float

    @property
    def _changes_output(self) -> bool:
        return True

    def forward(self, x: Tensor | None, residual: Tensor, context: StepContext) -> Tensor:
        ops, x = context.ops, super().forward(x, residual, context)
        if self.input_gate:
            ops.add(x, residual)
            x = self.input_gate.forward(residual, context)
        # The factor is for the sum of these two, which the next norm takes.
        ops.scale(residual, self.layer_scalar)
        ops.scale(x, self.layer_scalar)
        return x


@dataclass(frozen=True)
class PerLayerEmbeddings:
    """A layer's input is that layer's own embedding of the token, plus a projection of the model's embedding."""

    tables: Sequence[Weight]
    """For each layer, this rank's part of the vocabulary."""
    first_token: int
    table_scale: float
    projections: Sequence[Weight]
    norm: RmsNorm

    def __call__(self, token_ids: Tensor, embedded: Tensor, context: StepContext) -> None:
        ops = context.ops
        for layer, (table, projection) in enumerate(zip(self.tables, self.projections, strict=True)):
            total = _normed(ops, self.norm, context.linear(embedded, projection))
            # All ranks' terms but one are zero, so their sum is exact.
            own = context.group.all_reduce(ops.embed(token_ids, table, self.first_token))
            ops.scale(own, self.table_scale)
            ops.add(own, total)
            ops.scale(total, 0.5**0.5)
            context.carried[_input_key(layer)] = total


@dataclass(frozen=True)
class Gemma4Extension:
    experts: MixtureShape | None
    input_width: int = 0
    """The width of each layer's own input, or 0 if layers have none."""
    input_rows: int = 0

    def extend(self, reader: WeightReader, layer: int, sublayers: Sequence[Sublayer]) -> list[Sublayer]:
        (attention, mlp), prefix = sublayers, reader.prefix(layer)
        if self.experts:
            mlp = replace(mlp, norm=NoNorm(), body=_read_experts(reader, prefix, self.experts, mlp))
        gate = self._read_gate(reader, layer) if self.input_width else None
        scalar = float(reader.checkpoint.read(f"{prefix}layer_scalar", (1,)))
        return [attention, ClosingSublayer(mlp.norm, mlp.body, mlp.after_norm, mlp.scale, gate, scalar)]

    def load_inputs(self, reader: WeightReader) -> PerLayerEmbeddings | None:
        if not (width := self.input_width):
            return None
        model, slicer, ops, base = reader.model, reader.slicer, reader.share.ops, reader.base
        total, ours = len(model.layers) * width, split(self.input_rows, slicer.size, ALIGNMENT)[slicer.rank]
        table = slicer.matrices.read_table(f"{base}embed_tokens_per_layer.weight", (self.input_rows, total), ours)
        parts = [(f"{base}per_layer_model_projection", total, range(at, at + width)) for at in range(0, total, width)]
        weight = ops.vector(reader.checkpoint.read(f"{base}per_layer_projection_norm.weight", (width,)))
        return PerLayerEmbeddings(
            tables=[slicer.matrices.pack_table(columns) for columns in table.split(width, 1)],
            first_token=ours.start,
            # transformers rounds this factor to the model's type.
            table_scale=float(torch.tensor(width**0.5, dtype=ops.dtype)),
            projections=[slicer.pack_rows([part], False) for part in parts],
            # The model divides a projection by sqrt(hidden size) before this norm, which only changes the epsilon.
            norm=RmsNorm(weight, model.norm_eps * model.hidden_size),
        )

    def add_trials(self, subject: Subject) -> Subject:
        widths = [self.input_width] if self.input_width else []
        return replace(
            subject,
            scales_choices=bool(self.experts),
            joins=subject.joins | {(width, width) for width in widths},
            up_widths=subject.up_widths | {2 * width for width in widths},
        )

    def _read_gate(self, reader: WeightReader, layer: int) -> InputGate:
        prefix = reader.prefix(layer)
        slicer, width = reader.slicer, self.input_width
        return InputGate(
            layer=layer,
            gate=slicer.pack_rows([(f"{prefix}per_layer_input_gate", width, range(width))], False),
            widen=slicer.pack_columns(f"{prefix}per_layer_projection", width, range(width), False),
            norm=reader.norm(prefix, "post_per_layer_input_norm"),
        )


def _read_experts(reader: WeightReader, prefix: str, experts: MixtureShape, mlp: Sublayer) -> ExpertsBesideMlp:
    assert isinstance(mlp.body, Mlp)
    model, read = reader.model, reader.checkpoint.read
    router_weight = reader.share.ops.vector(read(f"{prefix}router.scale", (model.hidden_size,)))
    before, after = (reader.norm(prefix, f"{side}_feedforward_layernorm_2") for side in ("pre", "post"))
    return ExpertsBesideMlp(
        routed=reader.mlps.routed(prefix, experts),
        shared=mlp.body,
        mlp_norms=(mlp.norm, reader.norm(prefix, "post_feedforward_layernorm_1")),
        expert_norms=(before, after),
        router_norm=RmsNorm(router_weight, model.norm_eps),
        expert_scales=reader.slicer.matrices.keep_float(read(f"{prefix}router.per_expert_scale", (experts.count,))),
    )


def _input_key(layer: int) -> str:
    return f"input of layer {layer}"


def _normed(ops: Ops, norm: Norm, x: Tensor) -> Tensor:
    return norm.add_and_norm(ops, None, x)
