"""The operations that models are written against, and that each back end implements.

Shapes use T for a step's tokens, S for its sequences, R for its sampled rows, H and G for this rank's query and
KV heads (H is a multiple of G), D for the head size, and L for the layers.
Activations are contiguous and in `Ops.activation_dtype`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeVar

import torch
from torch import Tensor

from phalanx.kernels.experts import BiasedScoring, Experts, Routing, Scoring, address_table
from phalanx.kernels.latent import HeadMatrices, VectorCache
from phalanx.kernels.low_rank import LowRankBank, LowRankTerm, even
from phalanx.kernels.quantized import Quantized
from phalanx.kernels.recurrent import Convolution, DeltaRule, GroupNorm, SelectiveScan, StateLayout

_MAX_REPLAYS = 64

T = TypeVar("T")

PoolMode = Literal["sum", "weighted", "max"]
POOL_MODES: tuple[PoolMode, ...] = ("sum", "weighted", "max")
"""A kernel takes a mode's index here."""


@dataclass(frozen=True)
class Weight:
    """A [rows, columns] matrix. The layout of `data` belongs to the back end that packed it."""

    data: Tensor
    bias: Tensor | None
    rows: int
    columns: int
    target: int | None = field(default=None, kw_only=True)
    """Its number among the weights that can take a LoRA adapter, if it is one of them."""


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values. The layout inside a block belongs to the back end.

    Slots past a sequence's context hold anything, NaN included, and must not affect a result. The first dimension of
    each tensor is the block. Its stride may be longer than a block, and is the same for keys and values.
    """

    keys: Tensor
    values: Tensor
    kv_heads: int
    head_size: int
    key_scale: float = 1
    value_scale: float = 1
    """Only for an E4M3 cache. A number is divided by its scale, limited to 448, and rounded to even. NaN stays NaN.

    A token reads its own chunk from the cache too, so it sees the same rounded numbers however a prompt is cut.
    """


class KVLayers:
    """The caches that hold the same KV heads, one for each layer, for ops that go through all in one call."""

    def __init__(self, caches: Sequence[KVCache]) -> None:
        self.caches = caches
        self.kv_heads, self.head_size = caches[0].kv_heads, caches[0].head_size
        self.block_stride = caches[0].keys.stride(0)
        if len({(cache.kv_heads, cache.head_size, cache.keys.stride(0)) for cache in caches}) > 1:
            raise ValueError("Layers that are copied together must have heads of one shape, and one block stride.")
        self.addresses = address_table([(cache.keys, cache.values) for cache in caches], caches[0].keys.device)

    def rows_shape(self, tokens: int) -> tuple[int, ...]:
        return self.kv_heads, tokens, len(self.caches), 2, self.head_size


@dataclass(frozen=True)
class Layout:
    """Where a step's tokens sit in their sequences and in the cache. Tensors are int32, on the device.

    Sequence s owns rows query_starts[s]:query_starts[s + 1], which are the last tokens of its context. For a
    back end with `graph_safe_prefill`, a sequence may own no rows, and rows may follow the last sequence. Their results
    can be anything.
    """

    positions: Tensor  # [T], read by rope_store alone
    slots: Tensor  # [T], block * BLOCK_SIZE + offset
    query_starts: Tensor  # [S + 1]
    context_lens: Tensor  # [S], this step's tokens included
    table_starts: Tensor  # [S], where each sequence's blocks start in block_tables
    block_tables: Tensor  # [at least the blocks in use]
    # For choosing a launch shape. It changes between replays, so a captured call may depend only on whether it is 1.
    max_query_len: int
    max_context_len: int = 0
    """For sizing buffers: no context is longer, in any replay. With 0, the length of block_tables is the only bound."""


@dataclass(frozen=True)
class SamplingTensors:
    """How to draw a token from each row of logits. Tensors are [R], on the device."""

    temperatures: Tensor  # float32; 0 is greedy, and any other value is at least 1e-5
    top_ks: Tensor  # int32; 0 keeps all
    top_ps: Tensor  # float32 in [0, 1]; 1 keeps all
    min_ps: Tensor  # float32 in [0, 1]; 0 keeps all
    seeds: Tensor  # int64, read as unsigned
    positions: Tensor  # int32, the position that the new token will have


@dataclass(frozen=True)
class WideNorm:
    """An RMS norm of all of a model's queries together, and one of all its keys, for the heads that one rank has."""

    weights: Tensor  # [(H + G) * D]
    own_query_heads: int
    all_query_heads: int
    head_size: int
    eps: float


@dataclass(frozen=True)
class Softening:
    """What some models do to attention's scores before the softmax."""

    cap: float = 0
    """Each score becomes cap * tanh(score / cap)."""
    sinks: Tensor | None = None
    """[H], a score for each head that takes its share of the softmax and adds no value."""


PLAIN = Softening()


class WeightHome(Protocol):
    """Memory for weights that is not the back end's own."""

    def empty(self, count: int, dtype: torch.dtype) -> Tensor | None:
        """None if it has no such memory to give."""

    def keep(self, packed: T) -> T:
        """An equal tensor, weight or bank of experts whose tensors are in this memory."""


class Fusion(Protocol):
    """Ops that write a product's inputs in the form that it reads, and to memory that the caller chooses.

    They give the bits of the ops of the same names. An *operand* is such inputs, [T, columns], in the type that the
    back end multiplies in. Its rows may have gaps. Any aligned run of its columns is an operand too.
    """

    def takes(self, weight: Weight) -> bool:
        """Whether the weight can multiply an operand. It depends on the coding and the columns, not on the rows."""

    def is_aligned(self, width: int) -> bool:
        """Whether a run of an operand's columns, or a head in it, can have this width."""

    def has_gate(self, op: str) -> bool:
        """Whether `gate` has this activation."""

    def operand_words(self, columns: int) -> int:
        """The float32 words that a row of an operand takes."""

    def empty(self, tokens: int, words: int) -> Tensor:
        """float32 memory for a result."""

    def operand(self, memory: Tensor, columns: int) -> Tensor:
        """Lays an operand over float32 [T, `operand_words`]."""

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Returns an operand."""

    def attention(
        self, qkv: Tensor, cache: KVCache, layout: Layout, scale: float, window: int, softening: Softening, out: Tensor
    ) -> None:
        """Fills an operand."""

    def linear(self, x: Tensor, weight: Weight, out: Tensor | None = None, term: LowRankTerm | None = None) -> Tensor:
        """Multiplies an operand, and adds any term. `out` is float32, and its rows may have gaps."""

    def gate(self, x: Tensor, weight: Weight, op: str, out: Tensor, term: LowRankTerm | None = None) -> None:
        """Fills an operand with the activation `op` of an operand's product, to which any term is added first."""


class Ops(ABC):
    """A back end, bound to a device and to the type of its weights and cache."""

    name: str
    deterministic = False
    """Whether each row of each result is independent of the rest of its batch. Collectives must then keep it so."""
    home: WeightHome | None = None
    """Set while weights are loaded that are to outlive this process."""
    held_bytes = 0
    """The GPU memory that such weights take, which torch's allocator does not know of."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, activation_dtype: torch.dtype, fp8_cache: bool = False
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.cache_dtype = torch.float8_e4m3fn if fp8_cache else dtype
        self.activation_dtype = activation_dtype
        self._replays: dict[Hashable, Callable[[], Tensor] | None] = {}

    @property
    def graph_safe(self) -> bool:
        """Whether a CUDA graph can record the ops of a step in which every sequence has one token."""
        return False

    @property
    def graph_safe_prefill(self) -> bool:
        """Whether a CUDA graph can also record a step with a prefill."""
        return False

    @property
    def multiplies_tables(self) -> bool:
        """Whether `linear` takes the result of `pack_table`, so that tied embeddings are held once."""
        return True

    @property
    def fusion(self) -> Fusion | None:
        """If it has one, so does every other rank of its group."""
        return None

    def set_threads(self, threads: int) -> None:  # noqa: B027
        """For a back end with threads of its own. No result depends on their number."""

    def keep(self, packed: T) -> T:
        """For whatever was just packed and is large. The caller must use the result in its place."""
        return self.home.keep(packed) if self.home else packed

    def vector(self, values: Tensor, plus: float = 0) -> Tensor:
        """Prepares a norm weight or a bias from a host tensor of any float type."""
        values = values.to(self.dtype)
        return (
            (values.float() + plus if plus else values).to(self.device, self.activation_dtype, copy=True).contiguous()
        )

    @abstractmethod
    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        """Copies a host matrix of any float type and strides into this back end's layout for `linear`."""

    def pack_table(self, matrix: Tensor) -> Weight:
        """Like `pack`, for `embed`."""
        return self.pack(matrix)

    def pack_quantized(self, matrix: Quantized, bias: Tensor | None = None) -> Weight:
        """For `linear` only. A back end with kernels for it keeps it packed, in a subclass of Weight."""
        return self.pack(matrix.dense(), bias)

    def pack_expert(self, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        """For `join_experts`."""
        return self.pack_quantized(matrix, bias) if isinstance(matrix, Quantized) else self.pack(matrix, bias)

    def pack_experts(self, shares: Iterable[tuple[Tensor | Quantized, Tensor | None]], count: int) -> Experts:
        """Packs and joins `count` matrices, each with its bias. They must have one shape and coding."""
        return self.join_experts([self.keep(self.pack_expert(matrix, bias)) for matrix, bias in shares])

    @abstractmethod
    def join_experts(self, weights: list[Weight]) -> Experts:
        """For `expert_linear`. They must have one shape and coding."""

    @abstractmethod
    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int) -> KVCache:
        """Allocates one layer's cache, uninitialised."""

    @abstractmethod
    def block_bytes(self, kv_heads: int, head_size: int) -> int:
        """The size of one layer's keys and values in one block, with any padding."""

    @abstractmethod
    def cache_in(self, memory: Tensor, kv_heads: int, head_size: int) -> KVCache:
        """Lays one layer's cache over uint8 [blocks, `block_bytes`], whose rows start at multiples of 64 bytes.

        Layers of different shapes can thus take their blocks from the same memory.
        """

    @abstractmethod
    def pack_heads(self, matrices: Tensor) -> HeadMatrices:
        """Copies host matrices [H, rows, columns] of any float type and strides, for `head_linear`."""

    def low_rank_memory(self, slots: int, elements: int) -> Tensor:
        """For `LowRankBank.data`, uninitialised."""
        return torch.empty(slots, elements, dtype=self.dtype, device=self.device)

    def store_low_rank(
        self, bank: LowRankBank, slot: int, part: int, first: int, a: Tensor, b: Tensor, scale: float
    ) -> None:
        """Gives a part host matrices A [rank, columns] and B [rows, rank], of any float type and strides.

        A takes the rows from `first`. A slot's parts must take the rows in turn, with each rank rounded up to even.
        """
        rank, (columns, parts) = len(a), bank.shape
        has_room = rank <= bank.max_rank and 0 <= first <= (len(parts) - 1) * even(bank.max_rank) and not first % 2
        if not has_room or (a.shape, b.shape) != ((rank, columns), (parts[part], rank)):
            raise ValueError(f"A {list(a.shape)} and B {list(b.shape)} do not fit part {part} of {bank.shape}.")
        a, b = a.to(self.dtype), b.to(self.dtype)
        if rank % 2:
            a, b = torch.nn.functional.pad(a, (0, 0, 0, 1)), torch.nn.functional.pad(b, (0, 1))
        self._pack_low_rank(bank, slot, part, first, a, b)
        for cell, value in zip(
            (*bank.places[slot, part], bank.scales[slot, part]), (first, len(a), scale), strict=True
        ):
            cell.fill_(value)

    @abstractmethod
    def _pack_low_rank(self, bank: LowRankBank, slot: int, part: int, first: int, a: Tensor, b: Tensor) -> None:
        """Copies matrices of the model's type and of an even rank into `bank.data`."""

    @abstractmethod
    def embed(self, token_ids: Tensor, table: Weight, first_id: int) -> Tensor:
        """int32 [T] -> [T, columns]. Row i of the table is token first_id + i; other tokens give zeros."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        """[T, columns] -> [T, rows]: x @ weight.T + bias."""

    @abstractmethod
    def add_low_rank(self, x: Tensor, term: LowRankTerm, out: Tensor) -> None:
        """Adds scale * B @ (A @ x) of each row's slot to out [T, rows] in place. Other rows keep every bit.

        A @ x may be rounded to the model's type.
        """

    @abstractmethod
    def route(self, logits: Tensor, choices: int, scoring: Scoring) -> Routing:
        """Chooses among [T, E]. NaN counts as minus infinity."""

    @abstractmethod
    def float_linear(self, x: Tensor, matrix: Tensor) -> Tensor:
        """[T, columns], float32 [rows, columns] -> float32 [T, rows], with no rounding to 16 bits. For routers."""

    @abstractmethod
    def route_biased(self, logits: Tensor, choices: int, scoring: BiasedScoring) -> Routing:
        """Chooses among float32 [T, E]. NaN counts as minus infinity, and the lower group or expert wins a tie."""

    @abstractmethod
    def scale_choices(self, routing: Routing, scales: Tensor) -> None:
        """Multiplies each choice's weight in place by its expert's entry in float32 [E]."""

    @abstractmethod
    def expert_linear(self, x: Tensor, experts: Experts, routing: Routing) -> Tensor:
        """An input for each token or for each choice -> [T * K, rows]: `linear` with each choice's expert."""

    @abstractmethod
    def mix_experts(self, x: Tensor, routing: Routing) -> Tensor:
        """[T * K, width] -> [T, width]: each token's rows times their weights, added in order."""

    @abstractmethod
    def scale(self, x: Tensor, factor: float, cap: float = 0) -> None:
        """Multiplies [T, width] in place. With a cap, each product p then becomes cap * tanh(p / cap)."""

    @abstractmethod
    def add(self, x: Tensor, total: Tensor) -> None:
        """Adds x to the total [T, width] in place."""

    @abstractmethod
    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds x to the residual [T, width] in place, and returns the residual's RMS norm times the weight."""

    @abstractmethod
    def add_layer_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Like `add_norm`, but the norm subtracts the mean, and the bias is added last."""

    @abstractmethod
    def norm_heads(self, qkv: Tensor, weights: Tensor, head_size: int, eps: float) -> None:
        """Replaces each of the first N heads of qkv with its RMS norm times its part of weights [N * D]."""

    @abstractmethod
    def head_squares(self, qkv: Tensor, sources: Tensor, head_size: int) -> Tensor:
        """int32 [N] -> float32 [T, N]: the sum of the squares of each of those heads of qkv, or 0 for -1."""

    @abstractmethod
    def norm_across(self, qkv: Tensor, norm: WideNorm, squares: Tensor) -> None:
        """In place. `squares` has `head_squares` of all the model's query heads, and then of all its key heads."""

    @abstractmethod
    def rope_store(self, qkv: Tensor, cos_sin: Tensor, cache: KVCache, layout: Layout) -> None:
        """Rotates the queries of qkv [T, (H + 2G) * D] in place, and writes rotated keys and values to the cache.

        cos_sin is float32 [rows, D], of which layout.positions picks one for each token: D/2 cosines, then D/2 sines.
        Element i pairs with element i + D/2.
        """

    @abstractmethod
    def attention(
        self, qkv: Tensor, cache: KVCache, layout: Layout, scale: float, window: int = 0, softening: Softening = PLAIN
    ) -> Tensor:
        """Causal attention of the queries in qkv over the cache -> [T, H * D].

        With a window, a token sees only that many positions, its own included. A block that lies wholly before the
        window of its sequence's first token in this step may have gone to another request. Its table entry is still a
        valid block, but that block may hold anything, NaN and infinity included, and must affect no bit of the result.
        """

    @abstractmethod
    def rotate(self, x: Tensor, head_size: int, cos_sin: Tensor, positions: Tensor) -> None:
        """Rotates the last P elements of each head of x [T, H * head_size] in place, and stores nothing.

        cos_sin is float32 [rows, P], as for `rope_store`. Element i of those P pairs with element i + P/2.
        """

    @abstractmethod
    def head_linear(self, x: Tensor, matrices: HeadMatrices) -> Tensor:
        """[T, H * (columns + P)] -> [T, H * (rows + P)]. P may be 0.

        The first part of each head is multiplied by that head's matrix, and its last P elements are copied.
        """

    @abstractmethod
    def store_vectors(self, x: Tensor, cache: VectorCache, slots: Tensor) -> None:
        """Writes x [T, width] to the int32 slots [T]."""

    @abstractmethod
    def select_slots(
        self, queries: Tensor, weights: Tensor, cache: VectorCache, layout: Layout, count: int, longest: int
    ) -> Tensor:
        """A sparse indexer: queries [T, H * width], weights [T, H] -> int32 [T, count].

        A cached key scores the sum over the heads of weight * relu(query . key). Each token gets the slots of the best
        positions up to its own, in order of position, and then -1 if it has fewer than `count`. NaN counts as minus
        infinity, and the earlier position wins a tie. No context is longer than `longest`, which may size buffers.
        """

    @abstractmethod
    def latent_attention(
        self,
        queries: Tensor,
        cache: VectorCache,
        layout: Layout,
        latent_size: int,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of queries [T, H * width] -> [T, H * latent_size].

        A cached vector is the key of every head, and its first `latent_size` elements are the value. With the result of
        `select_slots`, a token sees only those slots. On a back end that is `deterministic`, no bit of a head's result
        depends on H. Otherwise a GPU splits a context more ways the fewer heads it has.
        """

    @abstractmethod
    def copy_out(self, layers: KVLayers, slots: Tensor, rows: Tensor) -> None:
        """Copies int32 slots [T] to contiguous rows [G, T, L, 2, D] of `cache_dtype`, each key before its value.

        Rows are laid out alike on every back end, and no scale is applied.
        """

    @abstractmethod
    def copy_in(self, layers: KVLayers, blocks: Tensor, rows: Tensor) -> None:
        """Fills int32 blocks [N], which all differ, from rows [G, N * BLOCK_SIZE, L, 2, D]."""

    @abstractmethod
    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, layout: StateLayout) -> Tensor:
        """[T, C or more] -> [T, C]: silu of the convolution of the first C columns. recurrent.py has the shapes."""

    @abstractmethod
    def gated_convolve(self, x: Tensor, convolution: Convolution, states: Tensor, layout: StateLayout) -> Tensor:
        """[T, 3 * C] -> [T, C]: the second third, times the convolution of the first third times the last."""

    @abstractmethod
    def delta_rule(
        self, convolved: Tensor, projected: Tensor, rule: DeltaRule, states: Tensor, layout: StateLayout
    ) -> Tensor:
        """Gated DeltaNet -> [T, H * Dv]. `projected` has C unread columns, then gates [H * Dv], b [H] and a [H].

        `convolved` [T, C] has the queries, keys and values. Queries and keys are divided by sqrt(squares + 1e-6), and
        queries by sqrt(Dk) too. A token multiplies a head's state by exp(-rate * softplus(a + step bias)), and then
        adds the outer product of its key and sigmoid(b) * (value - key @ state). The result is the RMS norm of
        query @ state, times the norm's weight, times silu(gate).
        """

    @abstractmethod
    def selective_scan(
        self, convolved: Tensor, projected: Tensor, scan: SelectiveScan, states: Tensor, layout: StateLayout
    ) -> Tensor:
        """Mamba-2 -> [T, H * Dv]. `projected` has C unread columns, then gates [H * Dv] and dt [H].

        `convolved` [T, C] has the queries, keys and values. The step is softplus(dt + step bias), within its limits. A
        token multiplies a head's state by exp(-rate * step), and then adds the outer product of its key and
        step * value. The result is (query @ state + skip * value) * silu(gate).
        """

    @abstractmethod
    def norm_groups(self, x: Tensor, norm: GroupNorm, squares: Tensor) -> None:
        """[T, H * Dv] in place. `squares` has `head_squares` of all the model's heads; only x's groups are read."""

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        """Multiplies [T, width] in place by the sigmoid of the gate [T, width]."""

    @abstractmethod
    def squared_relu(self, x: Tensor) -> Tensor:
        """[T, width] -> [T, width]. NaN stays NaN."""

    @abstractmethod
    def silu_gate(self, x: Tensor) -> Tensor:
        """[T, 2 * width] -> [T, width]: silu(first half) * second half."""

    @abstractmethod
    def gelu_gate(self, x: Tensor) -> Tensor:
        """Like `silu_gate`, with `gelu` in place of silu."""

    @abstractmethod
    def clamped_gate(self, x: Tensor, slope: float, limit: float) -> Tensor:
        """Likewise gate * sigmoid(slope * gate) * (up + 1), with the gate at most the limit, and the up within it."""

    @abstractmethod
    def gelu(self, x: Tensor) -> Tensor:
        """[T, width] -> [T, width], by the tanh approximation."""

    @abstractmethod
    def exact_gelu(self, x: Tensor) -> Tensor:
        """[T, width] -> [T, width], by the error function."""

    @abstractmethod
    def encoder_attention(self, qkv: Tensor, query_starts: Tensor, heads: int, longest: int) -> Tensor:
        """[T, 3 * H * D], int32 [S + 1] -> [T, H * D]. Each token sees its whole sequence, and there is no cache.

        Sequence s owns rows query_starts[s]:query_starts[s + 1], at most `longest`. Scores are divided by sqrt(D).
        """

    @abstractmethod
    def pool_rows(self, x: Tensor, spans: Tensor, sums: Tensor, mode: PoolMode) -> None:
        """Folds runs of the rows of x [T, width] into float32 sums [P, width] in place, a row at a time and in order.

        int32 spans [P, 3] has each run's first row, its number of rows, and its first row's position. "weighted"
        multiplies a row by its position + 1, and rounds that product before adding it. With "max", NaN stays NaN.
        """

    @abstractmethod
    def join_columns(self, left: Tensor, right: Tensor) -> Tensor:
        """[T, a], [T, b] -> [T, a + b]."""

    @abstractmethod
    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """[T, width], int32 [R] -> [R, width]."""

    @abstractmethod
    def sample(self, logits: Tensor, sampling: SamplingTensors) -> Tensor:
        """float32 [R, vocabulary], rows possibly strided -> int32 [R]. `ReferenceOps.sample` is the definition.

        The result is a valid token id whatever the logits hold.
        """

    def bind_sample(self, logits: Tensor, sampling: SamplingTensors, largest: Tensor) -> Callable[[], Tensor] | None:
        """A call that samples the present contents of these tensors, always into the same one. None if it cannot.

        It also fills float32 [R] with each row's largest logit, or with NaN if the row has one.
        """
        return None

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor] | None:
        """Records the ops that `forward` calls, without running them. None if this back end cannot.

        Each call of the result runs them on the present contents of the same input tensors. Its output is valid
        until the next capture or replay. `forward` may take views of tensors but must not compute with torch.
        """
        return None

    def replay(self, key: Hashable, forward: Callable[[], Tensor]) -> Tensor:
        """Returns `forward()`, from a capture if it can. Calls with one key must read the same tensors."""
        # Popped and put back, so that the first key is the least recently used.
        captured = self._replays[key] = self._replays.pop(key, None) or self.capture(forward)
        if len(self._replays) > _MAX_REPLAYS:
            del self._replays[next(iter(self._replays))]
        return (captured or forward)()

    def recording_of(self, output: Tensor) -> Callable[[], Tensor] | None:
        """The capture that the last `replay` ran, if that returned this tensor."""
        captured = next(reversed(self._replays.values()), None)
        return captured if getattr(captured, "output", None) is output else None

    def forget_replays(self) -> None:
        self._replays.clear()
