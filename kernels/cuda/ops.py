"""The ops on an NVIDIA GPU. None of them waits for the device."""

import torch
from torch import Tensor

from phalanx.kernels.cuda.attention import ops as attention
from phalanx.kernels.cuda.attention.encoder import encoder_attention
from phalanx.kernels.cuda.base import ACTIVATION_THREADS, MAX_THREADS, WARP
from phalanx.kernels.cuda.experts import ops as experts
from phalanx.kernels.cuda.products.ops import CudaProducts
from phalanx.kernels.cuda.recurrent import ops as recurrent
from phalanx.kernels.ops import POOL_MODES, PoolMode, SamplingTensors, Weight, WideNorm
from phalanx.kernels.tuned import TunedOps, unless_avoided

_HEADS_PER_BLOCK = 8
_READ_ON_HOST = {"add_low_rank"} | attention.READ_ON_HOST | experts.READ_ON_HOST | recurrent.READ_ON_HOST


class CudaOps(CudaProducts, experts.CudaExperts, attention.CudaAttention, recurrent.CudaRecurrent):
    """Keeps the reference's layouts, `add`, `scale` and `take_rows`. The ops here work on a row at a time."""

    name = "cuda"
    # On a GPU, torch computes every element of an activation in the same way.
    exact_paths = (
        *TunedOps.exact_paths,
        *("silu_gate", "gelu_gate", "clamped_gate", "sigmoid_gate", "gelu", "exact_gelu", "scale"),
    )

    @property
    def graph_safe(self) -> bool:
        return self.avoided.isdisjoint(_READ_ON_HOST) and self._attends_in_graphs

    @unless_avoided("embed")
    def embed(self, token_ids: Tensor, table: Weight, first_id: int) -> Tensor:
        tokens, width = token_ids.shape[0], table.columns
        out = table.data.new_empty(tokens, width)
        arguments = out, token_ids, table.data, first_id, table.rows, width
        self._context.launch("embed", (tokens, 1), self._threads(width), *arguments)
        return out

    @unless_avoided("head_squares")
    def head_squares(self, qkv: Tensor, sources: Tensor, head_size: int) -> Tensor:
        (tokens, width), count = qkv.shape, len(sources)
        out, grid = qkv.new_empty(tokens, count, dtype=torch.float32), (tokens, -(-count // _HEADS_PER_BLOCK))
        self._context.launch("head_squares", grid, _HEADS_PER_BLOCK * WARP, out, qkv, sources, width, count, head_size)
        return out

    @unless_avoided("norm_across")
    def norm_across(self, qkv: Tensor, norm: WideNorm, squares: Tensor) -> None:
        (tokens, width), normed, size = qkv.shape, len(norm.weights), norm.head_size
        sizes = width, normed, norm.own_query_heads * size, squares.shape[1], norm.all_query_heads, size
        arguments = qkv, norm.weights, squares, *sizes, float(norm.eps)
        self._context.launch("norm_across", (tokens, 1), self._threads(normed), *arguments)

    @unless_avoided("add_norm")
    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        tokens, width = residual.shape
        out = residual.new_empty(tokens, width)
        self._context.launch("add_norm", (tokens, 1), self._threads(width), out, x, residual, weight, width, float(eps))
        return out

    @unless_avoided("add_layer_norm")
    def add_layer_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        tokens, width = residual.shape
        out = residual.new_empty(tokens, width)
        arguments = out, x, residual, weight, bias, width, float(eps)
        self._context.launch("add_layer_norm", (tokens, 1), self._threads(width), *arguments)
        return out

    @unless_avoided("norm_heads")
    def norm_heads(self, qkv: Tensor, weights: Tensor, head_size: int, eps: float) -> None:
        tokens, width = qkv.shape
        heads = len(weights) // head_size
        arguments = qkv, weights, width, heads, head_size, float(eps)
        self._context.launch("norm_heads", (tokens, -(-heads // _HEADS_PER_BLOCK)), _HEADS_PER_BLOCK * WARP, *arguments)

    @unless_avoided("sigmoid_gate")
    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        self._elementwise("sigmoid_gate", x, gate)

    @unless_avoided("squared_relu")
    def squared_relu(self, x: Tensor) -> Tensor:
        return self._activation("squared_relu", x, x.shape[1])

    @unless_avoided("silu_gate")
    def silu_gate(self, x: Tensor) -> Tensor:
        return self._activation("silu_gate", x, x.shape[1] // 2)

    @unless_avoided("gelu_gate")
    def gelu_gate(self, x: Tensor) -> Tensor:
        return self._activation("gelu_gate", x, x.shape[1] // 2)

    @unless_avoided("clamped_gate")
    def clamped_gate(self, x: Tensor, slope: float, limit: float) -> Tensor:
        return self._activation("clamped_gate", x, x.shape[1] // 2, float(slope), float(limit))

    @unless_avoided("gelu")
    def gelu(self, x: Tensor) -> Tensor:
        return self._activation("gelu", x, x.shape[1])

    @unless_avoided("exact_gelu")
    def exact_gelu(self, x: Tensor) -> Tensor:
        return self._activation("exact_gelu", x, x.shape[1])

    @unless_avoided("encoder_attention")
    def encoder_attention(self, qkv: Tensor, query_starts: Tensor, heads: int, longest: int) -> Tensor:
        self._context.activate()
        return encoder_attention(qkv, query_starts, heads, longest, self._architecture)

    @unless_avoided("pool_rows")
    def pool_rows(self, x: Tensor, spans: Tensor, sums: Tensor, mode: PoolMode) -> None:
        count, width = sums.shape
        arguments = sums, x, spans, width, POOL_MODES.index(mode)
        self._load_and_launch("pool_rows", (count, -(-width // ACTIVATION_THREADS)), ACTIVATION_THREADS, *arguments)

    @unless_avoided("sample")
    def sample(self, logits: Tensor, sampling: SamplingTensors) -> Tensor:
        rows, vocabulary = logits.shape
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        tokens = logits.new_empty(rows, dtype=torch.int32)
        filters = sampling.temperatures, sampling.top_ks, sampling.top_ps, sampling.min_ps
        arguments = tokens, logits, logits.stride(0), vocabulary, *filters, sampling.seeds, sampling.positions
        self._context.launch("sample", (rows, 1), MAX_THREADS, *arguments)
        return tokens
