"""Workloads of the ops that read a cache."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from phalanx.kernels.checks.judge import Disagreement, Judge
from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.latent import IndexerShape, LatentShape, VectorCache
from phalanx.kernels.ops import KVCache, KVLayers, Layout, Softening
from phalanx.kernels.reference import to_cache
from phalanx.kernels.tuning import steps
from phalanx.kernels.tuning.menus import Case
from phalanx.kernels.tuning.steps import PATTERN_BLOCKS, MadeUpSequence, MadeUpStep
from phalanx.kernels.tuning.workload import PERIOD, OpCall, StepLimits, Workload
from phalanx.protos import BLOCK_SIZE

Plan = Callable[[int, StepLimits, int], list[MadeUpSequence]]
"""`steps.decodes` or `steps.prefill`."""

_PATTERN_SLOTS = PATTERN_BLOCKS * BLOCK_SIZE


class AttentionWorkload(Workload):
    op = "attention"

    def __init__(
        self,
        judge: Judge,
        sizes: Sequence[int],
        layers: int,
        limits: StepLimits,
        plan: Plan,
        subject: Subject,
        heads: tuple[int, int, int],
        window: int,
    ) -> None:
        super().__init__(judge, sizes, layers)
        self._limits, self._plan, self._window = limits, plan, window
        self._heads, self._kv_heads, self._size = heads
        self._scale = subject.scale or self._size**-0.5
        self._softening = Softening(subject.score_cap, 4 * judge.random(self._heads) if subject.has_sinks else None)
        self._block_bytes = self._ops.block_bytes(self._kv_heads, self._size)
        self._copies = steps.repeats(self._block_bytes, limits)

    @cached_property
    def _caches(self) -> tuple[KVCache, KVCache]:
        """The back end's, and the reference's, which has only the pattern."""
        judge, ops, shape = self._judge, self._ops, (self._kv_heads, self._size)
        pattern = steps.spoil(judge.random(PATTERN_BLOCKS, BLOCK_SIZE, self._kv_heads, 1, 2, self._size))
        rows, blocks = (
            pattern.flatten(0, 1).transpose(0, 1).contiguous().to(ops.cache_dtype),
            torch.arange(PATTERN_BLOCKS).int(),
        )
        memory = torch.zeros(self._copies, PATTERN_BLOCKS, self._block_bytes, dtype=torch.uint8, device=ops.device)
        ours, theirs = ops.cache_in(memory.flatten(0, 1), *shape), judge.reference.new_cache(PATTERN_BLOCKS, *shape)
        ops.copy_in(KVLayers([ours]), blocks.to(ops.device), rows.to(ops.device))
        judge.reference.copy_in(KVLayers([theirs]), blocks, rows.to(judge.reference.cache_dtype))
        memory[1:] = memory[0]
        key_scale, value_scale = judge.cache_scale(0.75), judge.cache_scale(1.5)
        ours, theirs = (replace(cache, key_scale=key_scale, value_scale=value_scale) for cache in (ours, theirs))
        return ours, theirs

    @cached_property
    def _rows(self) -> Tensor:
        """Scores spread by about 2 at any scale. A few keys then have most of the weight, so a wrong key shows."""
        rows = self._judge.random(PERIOD, (self._heads + 2 * self._kv_heads) * self._size)
        return rows.mul_(2 / (self._scale * self._size**0.5)).to(self._ops.dtype).float()

    def paths(self, case: Case) -> Collection[str]:
        """A case begins with its kind of step: decode or prefill."""
        return [self._ops.attention_paths[case.shape.partition(" ")[0]]]

    def call(self, tokens: int) -> OpCall:
        judge, ops, (ours, theirs) = self._judge, self._ops, self._caches
        step = MadeUpStep(self._plan(tokens, self._limits, 0), self._copies, self._window)
        qkv, layout, sinks = (
            self._repeated(self._rows, tokens),
            judge.moved(step.layout(self._limits)),
            self._softening.sinks,
        )
        settings = (
            self._scale,
            self._window,
            replace(self._softening, sinks=None if sinks is None else ops.vector(sinks)),
        )

        @functools.cache
        def expected() -> Tensor:
            rows = self._rows[torch.tensor(step.judged) % PERIOD]
            return judge.reference.attention(rows, theirs, step.judged_alone(), *settings[:2], self._softening)

        read, pairs = step.work()
        return OpCall(
            run=lambda: ops.attention(qkv, ours, layout, *settings),
            check=lambda result, _: judge.compare(result[step.judged], expected(), dtype=ops.dtype),
            moved_bytes=read * self._block_bytes / BLOCK_SIZE + 2 * tokens * self._heads * self._size * qkv.itemsize,
            flops=4 * pairs * self._heads * self._size,
            last_alone=lambda: ops.attention(qkv[-1:].clone(), ours, judge.moved(step.last_alone()), *settings),
        )


class _VectorWorkload(Workload):
    def __init__(
        self, judge: Judge, sizes: Sequence[int], layers: int, limits: StepLimits, plan: Plan, width: int, top_k: int
    ) -> None:
        super().__init__(judge, sizes, layers)
        self._limits, self._plan, self._width, self._top_k = limits, plan, width, top_k
        self._vector_bytes = width * self._ops.cache_dtype.itemsize
        self._copies = steps.repeats(BLOCK_SIZE * self._vector_bytes, limits)

    def _draw(self, *shape: int) -> Tensor:
        return self._judge.random(*shape)

    @cached_property
    def _caches(self) -> tuple[VectorCache, VectorCache]:
        judge, scale = self._judge, self._judge.cache_scale(0.5)
        pattern = steps.spoil(self._draw(PATTERN_BLOCKS, BLOCK_SIZE, self._width)).flatten(0, 1)
        held = to_cache(pattern, self._ops.cache_dtype, scale)
        ours = held.view(torch.uint8).to(self._ops.device).repeat(self._copies, 1).view(held.dtype)
        return VectorCache(ours, scale), VectorCache(held.to(judge.reference.cache_dtype), scale)

    def _step(self, tokens: int) -> MadeUpStep:
        """A sparse layer differs from a dense one only on contexts that exceed its selection."""
        return MadeUpStep(self._plan(tokens, self._limits, min(self._top_k, self._limits.context // 2)), self._copies)


class LatentWorkload(_VectorWorkload):
    op = "latent_attention"

    def __init__(
        self,
        judge: Judge,
        sizes: Sequence[int],
        layers: int,
        limits: StepLimits,
        plan: Plan,
        shape: LatentShape,
        top_k: int,
    ) -> None:
        """`top_k` is 0 for dense attention."""
        super().__init__(judge, sizes, layers, limits, plan, shape.latent_size + shape.rope_size, top_k)
        self._heads, self._latent_size = shape.heads, shape.latent_size

    @cached_property
    def _rows(self) -> Tensor:
        return 2 * self._judge.random(PERIOD, self._heads * self._width)

    def _selection(self, layout: Layout) -> Tensor | None:
        """Each token sees slots that are spread evenly over its context."""
        if not self._top_k:
            return None
        seen, places = layout.positions[:, None] + 1, torch.arange(self._top_k, device=layout.positions.device).int()
        positions = (places * seen // seen.clamp(max=self._top_k)).minimum(seen - 1)
        starts = layout.table_starts.repeat_interleave(layout.query_starts.diff())[:, None]
        slots = layout.block_tables[starts + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        return slots.masked_fill_(places >= seen, -1)

    def call(self, tokens: int) -> OpCall:
        judge, ops, (ours, theirs), step = self._judge, self._ops, self._caches, self._step(tokens)
        queries, layout = self._repeated(self._rows, tokens), judge.moved(step.layout(self._limits))
        settings, selected = (self._latent_size, self._width**-0.5), self._selection(layout)

        @functools.cache
        def expected() -> Tensor:
            rows, alone = self._rows[torch.tensor(step.judged) % PERIOD], step.judged_alone()
            return judge.reference.latent_attention(rows, theirs, alone, *settings, self._selection(alone))

        def last_alone() -> Tensor:
            alone = judge.moved(step.last_alone())
            return ops.latent_attention(queries[-1:].clone(), ours, alone, *settings, self._selection(alone))

        (read, pairs), both = step.work(self._top_k), self._heads * (self._width + self._latent_size)
        return OpCall(
            run=lambda: ops.latent_attention(queries, ours, layout, *settings, selected),
            check=lambda result, _: judge.compare(result[step.judged], expected(), dtype=ops.dtype),
            moved_bytes=read * self._vector_bytes + tokens * both * queries.itemsize,
            flops=2 * pairs * both,
            last_alone=last_alone,
        )


class IndexerWorkload(_VectorWorkload):
    op = "select_slots"

    def __init__(
        self, judge: Judge, sizes: Sequence[int], layers: int, limits: StepLimits, plan: Plan, shape: IndexerShape
    ) -> None:
        super().__init__(judge, sizes, layers, limits, plan, shape.head_size, shape.top_k)
        self._heads = shape.heads

    def _draw(self, *shape: int) -> Tensor:
        """Small integers make every score exact in any order of summation."""
        return torch.randint(-2, 3, shape, generator=self._judge.generator).float()

    @cached_property
    def _rows(self) -> tuple[Tensor, Tensor]:
        return self._draw(PERIOD, self._heads * self._width), self._draw(PERIOD, self._heads)

    def call(self, tokens: int) -> OpCall:
        judge, ops, (ours, theirs), step = self._judge, self._ops, self._caches, self._step(tokens)
        queries, weights = (self._repeated(rows, tokens) for rows in self._rows)
        layout, sizes = judge.moved(step.layout(self._limits)), (self._top_k, self._limits.context)

        @functools.cache
        def expected() -> Tensor:
            own_queries, own_weights = (rows[torch.tensor(step.judged) % PERIOD] for rows in self._rows)
            return judge.reference.select_slots(own_queries, own_weights, theirs, step.judged_alone(), *sizes)

        def check(result: Tensor, rounds_inputs: bool) -> None:
            # fmod keeps -1 as it is.
            if not torch.equal(result[step.judged].cpu().fmod(_PATTERN_SLOTS), expected()):
                raise Disagreement("it selected other positions than the reference")

        def last_alone() -> Tensor:
            alone = judge.moved(step.last_alone())
            return ops.select_slots(queries[-1:].clone(), weights[-1:].clone(), ours, alone, *sizes)

        read, pairs = step.work()
        return OpCall(
            run=lambda: ops.select_slots(queries, weights, ours, layout, *sizes),
            check=check,
            moved_bytes=read * self._vector_bytes + queries.nbytes + 4 * tokens * self._top_k,
            flops=2 * pairs * self._heads * self._width,
            last_alone=last_alone,
        )
