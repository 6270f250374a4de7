"""A multi-token prediction head. From the state that predicted a token, and that token, it predicts the next one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from phalanx.errors import first_line
from phalanx.host.logs import log
from phalanx.kernels.ops import Weight
from phalanx.shard.cache.spec import CachePlan
from phalanx.shard.cache.state_spec import StateSpec
from phalanx.shard.collectives.group import Group
from phalanx.shard.device.devices import is_out_of_memory, is_sticky
from phalanx.shard.models.architecture import PredictionHeadSpec
from phalanx.shard.models.blocks import Norm, Sublayer
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.load import WeightReader
from phalanx.shard.models.rope_table import RopeTable
from phalanx.shard.weights.formats import ChangedError


@dataclass(frozen=True)
class PredictionHeadWeights:
    """The embedding and the output matrix are the model's."""

    embedding_norm: Norm
    hidden_norm: Norm
    projection: Weight
    """Each rank holds whole rows, so its bits are the same at any shard count."""
    widths: Sequence[int]
    """Each rank's share of those rows."""
    sublayers: Sequence[Sublayer]
    """The first is the only mixer."""
    final_norm: Norm
    packed_bytes: int


@dataclass(frozen=True)
class PredictionHead:
    """Implements `Drafter`."""

    weights: PredictionHeadWeights
    cache_plan: CachePlan
    rope: RopeTable
    model_embed: Callable[[Tensor], Tensor]
    model_logits: Callable[[Tensor, Group], Tensor]
    state_specs: Mapping[int, StateSpec] = field(default_factory=dict)

    def forward(self, token_ids: Tensor, hidden: Tensor | None, context: StepContext, rows: Tensor | None) -> Tensor:
        """An image's token has its placeholder's embedding here, so the head sees the image only through `hidden`."""
        assert hidden is not None
        ops, group, weights = context.ops, context.group, self.weights
        embedded = weights.embedding_norm.add_and_norm(ops, None, group.all_reduce(self.model_embed(token_ids)))
        joined = ops.join_columns(embedded, weights.hidden_norm.add_and_norm(ops, None, hidden))
        residual = group.all_gather([ops.linear(joined, weights.projection)], weights.widths)
        mixer, *mlps = weights.sublayers
        x = mixer.forward(None, residual, context)
        # The cache is complete, so following a prefill runs no expert.
        if rows is not None:
            if not len(rows):
                return x[:0]
            x, residual = ops.take_rows(x, rows), ops.take_rows(residual, rows)
        for mlp in mlps:
            x = mlp.forward(x, residual, context)
        return weights.final_norm.add_and_norm(ops, x, residual)

    def logits(self, hidden: Tensor, group: Group) -> Tensor:
        return self.model_logits(hidden, group)


def read_head(reader: WeightReader) -> PredictionHeadWeights | str:
    """The head, or else the reason why there is none. The model can run without it."""
    model, checkpoint = reader.model, reader.checkpoint
    if not isinstance(spec := model.head, PredictionHeadSpec):
        return spec
    first = reader.prefix(len(model.layers))
    if not (checkpoint.is_dummy or any(name.startswith(first) for name in checkpoint.names)):
        return f"The checkpoint has no prediction head: no tensor's name begins with {first.removesuffix('.')}."
    try:
        with reader.slicer.matrices.forgetting_on_error():
            return _read(reader, spec)
    except Exception as error:
        # Memory that a part of the head has taken comes back only with a new load.
        if isinstance(error, ChangedError) or is_out_of_memory(error) or is_sticky(error):
            raise
        log.warning(problem := f"The prediction head cannot be loaded. {first_line(error)}")
        return problem


def _read(reader: WeightReader, spec: PredictionHeadSpec) -> PredictionHeadWeights:
    slicer, layers = reader.slicer, dict(enumerate(spec.layers, len(reader.model.layers)))
    first, last, before = reader.prefix(min(layers)), reader.prefix(max(layers)), slicer.matrices.packed_bytes
    embedding_norm, hidden_norm, final_norm = (
        reader.norm("", name.format(first=first, last=last))
        for name in (spec.embedding_norm, spec.hidden_norm, spec.final_norm)
    )
    projection = slicer.whole_rows(spec.projection.format(first=first), range(2 * slicer.hidden_size), False)
    return PredictionHeadWeights(
        embedding_norm=embedding_norm,
        hidden_norm=hidden_norm,
        projection=slicer.matrices.pack_whole(*projection),
        widths=list(map(len, slicer.output_shares)),
        sublayers=[sublayer for index, layer in layers.items() for sublayer in reader.sublayers(index, layer)],
        final_norm=final_norm,
        packed_bytes=slicer.matrices.packed_bytes - before,
    )
