"""The small layers that follow pooling: sentence-transformers' Dense modules, and a checkpoint's classifier."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.formats.sentence_model import Pooling
from phalanx.kernels.ops import Ops
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.weights.checkpoint import Checkpoint

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
}


@dataclass(frozen=True)
class PooledProjection:
    """Its tensors are float32, and every rank has them whole."""

    matrix: Tensor
    bias: Tensor | None
    activation: str = "identity"
    has_residual: bool = False
    residual_matrix: Tensor | None = None
    """For a residual whose width is not the result's."""

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.matrix, self.bias, self.residual_matrix) if tensor is not None]

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        """float32 [N, inputs] -> float32 [N, outputs]. No bit of a row depends on the other rows."""
        inputs = x.to(ops.activation_dtype)
        result = ops.float_linear(inputs, self.matrix)
        if self.bias is not None:
            result = result + self.bias
        if activation := _ACTIVATIONS.get(self.activation):
            # On a CPU, torch computes the last few elements of a tensor with other code, which rounds differently.
            result = torch.stack([activation(row) for row in result]) if result.is_cpu else activation(result)
        if self.has_residual:
            result = result + (x if self.residual_matrix is None else ops.float_linear(inputs, self.residual_matrix))
        return result


def read_projections(pooling: Pooling, model: Architecture, checkpoint: Checkpoint, ops: Ops) -> list[PooledProjection]:
    """A Dense module's tensors are named after its folder, as in 2_Dense/linear.weight."""

    def read(name: str, *shape: int) -> Tensor:
        return ops.keep(checkpoint.read(name, shape).to(ops.device, torch.float32, copy=True).contiguous())

    def linear(name: str, outputs: int, inputs: int, has_bias: bool) -> tuple[Tensor, Tensor | None]:
        return read(f"{name}.weight", outputs, inputs), read(f"{name}.bias", outputs) if has_bias else None

    projections, width = [], len(pooling.modes) * model.hidden_size
    for dense in pooling.dense:
        tensors = linear(f"{dense.folder}/linear", dense.outputs, width, dense.has_bias)
        has_matrix = dense.has_residual and dense.outputs != width
        residual = read(f"{dense.folder}/residual.weight", dense.outputs, width) if has_matrix else None
        projections.append(PooledProjection(*tensors, dense.activation, dense.has_residual, residual))
        width = dense.outputs
    if pooling.head == "classifier" and model.encoder:
        inner, last = model.encoder.classifier
        projections.append(PooledProjection(*linear(inner, width, width, True), "tanh"))
        projections.append(PooledProjection(*linear(last, pooling.width, width, True)))
    elif pooling.head == "classifier":
        projections.append(PooledProjection(*linear("score", pooling.width, width, checkpoint.has("score.bias"))))
    return projections
