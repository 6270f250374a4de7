"""A model's image tower, whole on every rank. Its code is its family's, in phalanx/vision."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from phalanx.errors import ConfigError
from phalanx.kernels.ops import Ops, Weight
from phalanx.kernels.quantized import Quantized
from phalanx.shard.held.manifest import Manifest
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.matrices import Matrices
from phalanx.shard.weights.quantization.scheme import Scheme
from phalanx.vision import SIDES
from phalanx.vision.side import ImageSide, Layer, Pixels

T = TypeVar("T")

_ATTENTION = "phalanx_tower"
_TOKENS_AT_ONCE = 2048
_LEAST_SHARED_TOKENS = 256


def pass_over_tower(checkpoint: Checkpoint, config: Mapping[str, Any]) -> None:
    """For a model that is given no images. Its tower's tensors then do not count as stray."""
    if config.get("model_type") in SIDES:
        checkpoint.unused += f"|{SIDES[config['model_type']].tensors}"


class Tower:
    """Implements `Parts`.

    On a CPU, the number of threads changes with the group's size, and no bit may change with it. So products are our
    own kernels', attention is cut into tasks by its shape alone, and torch runs all else on one thread.
    """

    def __init__(self, side: ImageSide, checkpoint: Checkpoint | Manifest, scheme: Scheme | None, ops: Ops) -> None:
        self.side = side
        self.answers: dict[str, object] = checkpoint.get("tower") if isinstance(checkpoint, Manifest) else {}
        """All that the family's code has asked of the checkpoint. With these, the same code needs no checkpoint."""
        self._checkpoint = None if isinstance(checkpoint, Manifest) else checkpoint
        self._scheme, self._ops = scheme, ops
        self._job = threading.local()
        """The `tick`, `pool` and `workers` of this thread's encoding. Other threads may have paused in theirs."""
        self._encode = side.load_tower(self)

    def encode(self, pixels: Pixels, threads: int, tick: Callable[[], None]) -> Tensor:
        """[rows, row width]. `tick` is called often, while no other thread works on it, and can wait or raise."""
        job = self._job
        job.tick, job.workers = tick, max(threads // torch.get_num_threads(), 1)
        with ThreadPoolExecutor(job.workers) as job.pool, torch.no_grad():
            return self._encode(torch.from_numpy(pixels).to(self._ops.device).float())

    @property
    def is_on_cpu(self) -> bool:
        return self._ops.device.type == "cpu"

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._answer(f"shape {name}", lambda c: tuple(c.layout(name).shape) if c.has(name) else None)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._answer(f"tensor {name}", lambda checkpoint: self._ops.vector(checkpoint.read(name, shape)))

    def linear(self, name: str, rows: int, columns: int, has_bias: bool = True) -> Layer:
        ops = self._ops

        def read(checkpoint: Checkpoint) -> Weight:
            # A tower is a small part of the model, so it is never rounded, and is widened if it is stored packed.
            matrix = Matrices(checkpoint, self._scheme, ops).read_as_stored(name, rows, columns)
            matrix = matrix.dense() if isinstance(matrix, Quantized) else matrix
            bias = ops.vector(checkpoint.read(f"{name}.bias", (rows,))) if has_bias else None
            if self.is_on_cpu:
                return ops.pack(matrix, bias)
            return Weight(matrix.to(ops.device, ops.dtype), bias, rows, columns)

        weight = self._answer(f"linear {name}", read)
        if not self.is_on_cpu:
            return lambda x: self._ticked(functional.linear(x, weight.data, weight.bias))

        def multiply(x: Tensor) -> Tensor:
            runs = x.reshape(-1, columns).contiguous().split(_TOKENS_AT_ONCE)
            return _joined([self._ticked(ops.linear(run, weight)) for run in runs], 0).view(*x.shape[:-1], rows)

        return multiply

    def module(self, build: Callable[[], nn.Module], *prefixes: str) -> Any:
        from transformers import AttentionInterface
        from transformers.initialization import no_init_weights

        prefix = self._answer(f"prefix {prefixes[0]}", lambda checkpoint: _find_prefix(checkpoint, prefixes))
        AttentionInterface.register(_ATTENTION, _attend)
        # Its parameters are never written to, so they take no memory.
        with no_init_weights():
            network = build().eval()
        for path, module in list(network.named_modules()):
            name = f"{prefix}{path}".rstrip(".")
            if isinstance(module, nn.Linear):
                product = self.linear(name, module.out_features, module.in_features, module.bias is not None)
                network.set_submodule(path, _Function(product))
                continue
            for own, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, own, nn.Parameter(self.tensor(f"{name}.{own}", *parameter.shape), requires_grad=False))
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                module.forward = self._patch_product(module)  # type: ignore[method-assign,assignment]
            if config := getattr(module, "config", None):
                config._attn_implementation, module.phalanx_attend = _ATTENTION, self.attend
        return network.to(self._ops.device)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if not queries.is_cpu or keys.shape[2] < _LEAST_SHARED_TOKENS:
            return functional.scaled_dot_product_attention(queries, keys, values)
        attended = queries.new_empty(queries.transpose(1, 2).shape).transpose(1, 2)

        def run(task: tuple[int, int]) -> None:
            head, tokens = slice(task[0], task[0] + 1), slice(task[1], task[1] + _TOKENS_AT_ONCE)
            seen = keys[:, head].contiguous(), values[:, head].contiguous()
            attended[:, head, tokens] = functional.scaled_dot_product_attention(queries[:, head, tokens], *seen)

        _, heads, count, _ = queries.shape
        job, tasks = self._job, [(head, first) for first in range(0, count, _TOKENS_AT_ONCE) for head in range(heads)]
        for start in range(0, len(tasks), job.workers):
            list(job.pool.map(run, tasks[start : start + job.workers]))
            job.tick()
        return attended

    def skip(self, prefix: str) -> None:
        if self._checkpoint:
            self._checkpoint.unused += "|^" + prefix.replace(".", r"\.")

    def normalize(self, pixels: Tensor, mean: Sequence[float], std: Sequence[float], axis: int) -> Tensor:
        shape = [-1] + [1] * (pixels.dim() - 1 - axis)
        centred = pixels - pixels.new_tensor(mean).view(shape)
        return (centred / pixels.new_tensor(std).view(shape)).to(self._ops.activation_dtype)

    def _answer(self, question: str, read: Callable[[Checkpoint], T]) -> T:
        if self._checkpoint and question not in self.answers:
            self.answers[question] = self._ops.keep(read(self._checkpoint))
        return cast(T, self.answers[question])

    def _patch_product(self, convolution: nn.Conv2d | nn.Conv3d) -> Layer:
        """A convolution over patches that do not overlap is a matrix product.

        On a GPU torch would give the convolution to cuDNN, which builds a plan for each new size while streams wait.
        """
        sizes, padding = convolution.kernel_size, convolution.padding
        if convolution.stride != sizes or (padding != "valid" and any(padding)):
            raise ConfigError("The image tower has a convolution whose patches overlap or are padded.")

        def multiply(x: Tensor) -> Tensor:
            for axis, size in enumerate(sizes, 2):
                x = x.unfold(axis, size, size)
            # [batch, *grid, the values of a patch]
            patches = x.movedim(1, 1 + len(sizes)).flatten(1 + len(sizes))
            weight, bias = convolution.weight.flatten(1), convolution.bias
            runs = patches.split(_TOKENS_AT_ONCE) if x.is_cpu else [patches]
            return _joined([self._ticked(functional.linear(run, weight, bias)) for run in runs], 0).movedim(-1, 1)

        return multiply

    def _ticked(self, result: Tensor) -> Tensor:
        self._job.tick()
        return result


class _Function(nn.Module):
    def __init__(self, function: Layer) -> None:
        super().__init__()
        self.forward = function


def _find_prefix(checkpoint: Checkpoint, prefixes: Sequence[str]) -> str:
    found = [prefix for prefix in prefixes if any(name.startswith(prefix) for name in checkpoint.names)]
    if not (found or checkpoint.is_dummy):
        raise ConfigError(
            f"The checkpoint lacks its image tower ({prefixes[0]}*); set --language-model-only to serve its text."
        )
    return (found or prefixes)[0]


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


def _attend(module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    """transformers' attention interface. Towers use no mask here, since no piece is padded."""
    return module.phalanx_attend(queries, keys, values).transpose(1, 2), None
