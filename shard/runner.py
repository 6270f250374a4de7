"""Runs steps on one rank's slice of a model."""

import functools
import itertools
import json
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from phalanx.errors import ConfigError, first_line
from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.ops import KVCache, Ops
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from phalanx.shard.graph_sizes import Size, graph_sizes, smallest_fit
from phalanx.shard.graphs import Graphs
from phalanx.shard.inputs import SPARE_BLOCKS, InputBuffer, Inputs, indices, ints
from phalanx.shard.launched import Launched
from phalanx.shard.logprobs import Logprobs
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.quantization.scheme import read_scheme
from phalanx.shard.reporter import Findings
from phalanx.shard.sampler import Sampler
from phalanx.shard.staging import Staging
from phalanx.shard.trials import trial_step
from phalanx.shard.weights import Checkpoint

MAX_LAUNCHED = 2
"""The steps that may have been launched and not yet read."""

_MAX_CAPTURES = 64
_SCORED_AT_ONCE = 64


class Runner:
    """The weights and the cache outlive an epoch. Whatever a collective touches lasts from `join` to `leave`."""

    def __init__(
        self,
        wanted: pb.Slice,
        model: Architecture,
        checkpoint: Checkpoint,
        ops: Ops,
        specimens: Specimens | None = None,
    ) -> None:
        if ops.device.type == "cuda":
            # The default stream cannot be captured. With one stream for everything, nothing needs ordering.
            torch.cuda.set_stream(torch.cuda.Stream(ops.device))
        self.slice = wanted
        self.ops = ops
        scheme = read_scheme(json.loads(wanted.config_json or "{}"), wanted.quantization)
        self.decoder = Decoder(
            model,
            checkpoint,
            ops,
            wanted.rank,
            wanted.size,
            wanted.max_model_len,
            scheme,
            wanted.max_num_batched_tokens,
            specimens,
        )
        has_graphs = ops.graph_safe and not wanted.enforce_eager
        self.graph_sizes = graph_sizes(wanted, ops.graph_safe_prefill) if has_graphs else []
        self._caches: list[KVCache] = []
        self._num_blocks = 0
        self._inputs: InputBuffer | None = None
        self._stagings = itertools.cycle([Staging(ops.device) for _ in range(MAX_LAUNCHED)])
        self._sampler = Sampler(ops, wanted.max_num_seqs)
        self._group = Group()
        self._graphs: Graphs | None = None
        self._captures: dict[tuple[int, int, int], Callable[[], Tensor] | None] = {}
        self._previous = self._no_tokens = torch.zeros(0, dtype=torch.int32, device=ops.device)

    @property
    def lacks_graphs(self) -> bool:
        return bool(self._graphs and self._graphs.next_missing())

    def join(
        self, group: Group, num_blocks: int, known: pb.GraphChecks | None = None, findings: Findings | None = None
    ) -> None:
        """Takes a group that has met, and proves it with a prefill and a decode, which also compile the kernels."""
        self.allocate(num_blocks)
        self._group, known = group, known or pb.GraphChecks()
        if group.capturable and (sizes := [size for size in self.graph_sizes if size.path not in known.avoided]):
            width = self.decoder.model.hidden_size
            self._graphs = Graphs(sizes, width, self.ops, group, known.proven, findings or Findings())
        length = min(2, self.slice.max_num_batched_tokens, self.slice.max_model_len - 1)
        self.launch(trial_step([length], [length])).wait()
        self.launch(trial_step([1], [length + 1])).wait()

    def allocate(self, num_blocks: int) -> None:
        """Replaces the KV cache, unless it has this size."""
        if num_blocks == self._num_blocks:
            return
        self._caches, self._num_blocks = [], 0
        try:
            self._caches = self.decoder.new_caches(num_blocks + SPARE_BLOCKS)
            self._inputs = InputBuffer(self.slice, num_blocks, self.ops.device, self.decoder.rope)
        except (OSError, MemoryError, RuntimeError) as error:
            raise ConfigError(
                f"Cannot allocate a KV cache of {num_blocks * self.decoder.block_bytes / 2**30:,.1f} GiB "
                f"({first_line(error)}); lower --kv-cache-memory-bytes or --gpu-memory-utilization."
            ) from error
        self._num_blocks = num_blocks

    def leave(self) -> None:
        if self._graphs:
            self._graphs.destroy()
        self._captures.clear()
        self._group, self._graphs, self._previous = Group(), None, self._no_tokens

    def launch(self, step: pb.StepRequest) -> Launched:
        """Queues a step on the device. Steps must be read in order, and no more than MAX_LAUNCHED be unread.

        If the result awaits masks, `sample` must be called before the next launch.
        """
        launched = Launched(step, self._group, next(self._stagings))
        launched.staging.reset()
        if step.captures_graph:
            self._capture_next(launched)
            return launched
        launched.logits = self._forward(launched)
        if self._group.rank or not step.awaits_masks:
            self.sample(launched, pb.Masks())
        return launched

    def sample(self, launched: Launched, masks: pb.Masks) -> None:
        step, staging, logits, tokens = launched.step, launched.staging, launched.logits, self._no_tokens
        assert logits is not None
        if step.sampled and self._group.rank == 0:
            logits = self._trimmed(logits)
            tokens = self._sampler.sample(logits, step, masks, self._previous, staging)
            launched.token_ids = staging.download(tokens)
            if max((wanted := ints(step.logprobs)).tolist(), default=-1) >= 0:
                launched.logprobs = Logprobs(logits, tokens, wanted, staging)
        elif step.sampled:
            tokens = staging.upload(np.zeros(len(ints(step.sampled)), np.int32))
        self._previous = self._group.broadcast(tokens) if step.sampled else tokens
        staging.seal()
        launched.logits = None

    def _forward(self, launched: Launched) -> Tensor:
        """On rank 0, the logits of the step's samples."""
        assert self._inputs
        step, staging = launched.step, launched.staging
        if step.scored_rows:
            inputs = self._inputs.fill(step, self._previous, staging)
            self._score(launched, hidden := self._hidden(inputs))
            return self._logits(hidden, inputs.sampled_rows)

        if self._graphs and (
            size := smallest_fit(self._graphs.sizes, len(ints(step.token_ids)), len(ints(step.query_lens)))
        ):
            inputs = self._inputs.fill(step, self._previous, staging, size)
            # The logits stay outside: they are two launches, and would be most of each graph's memory.
            return self._logits(self._through_graph(size, inputs, staging), inputs.sampled_rows)

        inputs = self._inputs.fill(step, self._previous, staging)

        def forward() -> Tensor:
            return self.decoder.logits(self._hidden(inputs, inputs.sampled_rows), self._group)

        if not self._group.capturable:
            return forward()
        # Popped and put back, so that the first key is the least recently used.
        replay = self._captures.pop(inputs.shape, None) or self.ops.capture(forward)
        self._captures[inputs.shape] = replay
        if len(self._captures) > _MAX_CAPTURES:
            del self._captures[next(iter(self._captures))]
        return (replay or forward)()

    def _capture_next(self, launched: Launched) -> None:
        assert self._inputs
        if self._graphs and (size := self._graphs.next_missing()):
            # Twice, for the eager run and the capture. Each has its own text, so the second cannot lean on the first.
            for first_token in (1, 2):
                if size in self._graphs.sizes:
                    inputs = self._inputs.made_up(size, first_token, self._no_tokens, launched.staging)
                    self._through_graph(size, inputs, launched.staging)
        launched.lacks_graphs = self.lacks_graphs
        launched.staging.seal()

    def _through_graph(self, size: Size, inputs: Inputs, staging: Staging) -> Tensor:
        assert self._graphs
        return self._graphs.run(size, inputs.tokens, functools.partial(self._hidden, inputs), staging)

    def _score(self, launched: Launched, hidden: Tensor) -> None:
        """A few rows at a time: the logits of a whole prefill would take gigabytes."""
        step, staging = launched.step, launched.staging
        rows, token_ids = indices(step.scored_rows, len(hidden)), indices(step.scored_token_ids, self.slice.vocab_size)
        for start in range(0, len(rows), _SCORED_AT_ONCE):
            part = slice(start, start + _SCORED_AT_ONCE)
            logits = self._logits(hidden, staging.upload(rows[part]))
            if self._group.rank == 0:
                logits, wanted = self._trimmed(logits), ints(step.scored_logprobs)[part]
                launched.scores.append(Logprobs(logits, staging.upload(token_ids[part]), wanted, staging))

    def _trimmed(self, logits: Tensor) -> Tensor:
        """In float32, and without the embedding's padding. Even a torch call that changes nothing takes time."""
        if logits.shape[1] > self.slice.vocab_size:
            logits = logits[:, : self.slice.vocab_size]
        return logits if logits.dtype is torch.float32 else logits.float()

    def _hidden(self, inputs: Inputs, rows: Tensor | None = None) -> Tensor:
        return self.decoder.forward(inputs.token_ids, inputs.layout, self._caches, self._group, rows)

    def _logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return self.decoder.logits(self.ops.take_rows(hidden, rows), self._group)
