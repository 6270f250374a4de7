"""Runs steps on one rank's slice of a model."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from phalanx import hub
from phalanx.errors import ConfigError, first_line
from phalanx.kernels.ops import BLOCK_SIZE, KVCache, Ops
from phalanx.protos import shard_pb2 as pb
from phalanx.shard import sampler
from phalanx.shard.collectives.group import Group
from phalanx.shard.inputs import InputBuffer, Inputs, Ints, ints
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.weights import Checkpoint

_MAX_CAPTURES = 64


class Runner:
    """The weights and the cache outlive an epoch. Whatever a collective touches lasts from `join` to `leave`."""

    def __init__(
        self, wanted: pb.Slice, model: Architecture, files: list[Path], ops: Ops, progress: hub.Progress
    ) -> None:
        self.slice = wanted
        self.ops = ops
        self._decoder = Decoder(model, Checkpoint(files, progress), ops, wanted.rank, wanted.size, wanted.max_model_len)
        self._caches: list[KVCache] = []
        self._num_blocks = 0
        self._group = Group()
        self._inputs = InputBuffer(wanted, 0, ops.device)
        self._captures: dict[tuple[int, int, int], Callable[[], Tensor] | None] = {}
        self._previous: Ints = np.empty(0, np.int32)

    @property
    def block_bytes(self) -> int:
        return self._decoder.block_bytes

    @property
    def step_bytes(self) -> int:
        """An upper estimate of the activations and logits of the largest step."""
        model, limits = self._decoder.model, self.slice
        widths = 8 * model.hidden_size + 4 * model.mlp_size // limits.size
        return limits.max_num_batched_tokens * widths * 4 + limits.max_num_seqs * model.embedding_rows * 16

    def join(self, group: Group, num_blocks: int) -> None:
        """Takes a group that has met, and proves it with a prefill and a decode, which also compile the kernels."""
        if num_blocks != self._num_blocks:
            self._caches, self._num_blocks = [], 0
            try:
                self._caches = self._decoder.new_caches(num_blocks)
            except (OSError, MemoryError, RuntimeError) as error:
                raise ConfigError(
                    f"Cannot allocate a KV cache of {num_blocks * self.block_bytes / 2**30:,.1f} GiB "
                    f"({first_line(error)}); lower --kv-cache-memory-bytes or --gpu-memory-utilization."
                ) from error
            self._inputs = InputBuffer(self.slice, num_blocks, self.ops.device)
            self._num_blocks = num_blocks
        self._group = group
        length = min(2, self.slice.max_num_batched_tokens, self.slice.max_model_len - 1)
        self.step(_trial_step(length, length))
        self.step(_trial_step(1, length + 1))

    def leave(self) -> None:
        self._captures.clear()
        self._group = Group()

    def step(self, step: pb.StepRequest) -> pb.StepResponse:
        response = pb.StepResponse(epoch=step.epoch, step=step.step)
        logits = self._forward(self._inputs.fill(step, self._previous))
        if self._group.rank == 0 and step.sampled:
            logits = logits[:, : self.slice.vocab_size].float()
            tokens = sampler.sample(self.ops, logits, step, self._previous)
        else:
            tokens = torch.zeros(len(ints(step.sampled)), dtype=torch.int32, device=self.ops.device)
        if step.sampled:
            tokens = self._group.broadcast(tokens)
        elif self.ops.device.type == "cuda":
            # Reading no tokens would not wait, and the answer must mean that the step has run.
            torch.cuda.synchronize(self.ops.device)
        self._previous = tokens.cpu().numpy().copy()
        # An aborted collective returns garbage, not an error.
        self._group.check()
        if self._group.rank == 0:
            response.token_ids.extend(self._previous.tolist())
            response.logprobs.extend(sampler.logprobs(logits, self._previous, step))
        return response

    def _forward(self, inputs: Inputs) -> Tensor:
        forward = functools.partial(
            self._decoder.forward, inputs.token_ids, inputs.layout, inputs.sampled_rows, self._caches, self._group
        )
        if not self._group.capturable:
            return forward()
        # Popped and put back, so that the first key is the least recently used.
        replay = self._captures.pop(inputs.shape, None) or self.ops.capture(forward)
        self._captures[inputs.shape] = replay
        if len(self._captures) > _MAX_CAPTURES:
            del self._captures[next(iter(self._captures))]
        return (replay or forward)()


def _trial_step(query_len: int, context_len: int) -> pb.StepRequest:
    def packed(*values: float, dtype: str = "<i4") -> bytes:
        return np.array(values, dtype).tobytes()

    assert context_len <= BLOCK_SIZE
    return pb.StepRequest(
        token_ids=packed(*[0] * query_len),
        query_lens=packed(query_len),
        context_lens=packed(context_len),
        block_tables=packed(0),
        sampled=packed(0),
        temperatures=packed(1, dtype="<f4"),
        top_ks=packed(0),
        top_ps=packed(1, dtype="<f4"),
        min_ps=packed(0, dtype="<f4"),
        seeds=packed(0, dtype="<u8"),
        logprobs=packed(-1),
    )
