"""A fixed computation on one rank's slice, whose digest changes if the rank computes wrongly."""

import functools
import hashlib
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels.ops import Ops
from phalanx.kernels.tuned import TunedOps
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.state_store import StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.collectives.group import Group
from phalanx.shard.device.staging import Staging
from phalanx.shard.models.adapters.slots import AdapterSlots
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.models.encoders.encoder import Encoder
from phalanx.shard.models.pooling.pooler import Pooler
from phalanx.shard.runner.inputs import InputBuffer, step_adapters
from phalanx.shard.runner.state_inputs import StateInputs
from phalanx.shard.weights.matrices import ALIGNMENT
from phalanx.shard.weights.partition import split

_CPU_PROMPT_TOKENS = 3
"""So few cost no more than one, because reading the weights takes longer."""
_GPU_PROMPT_TOKENS = BLOCK_SIZE + 4
"""More than a block, and more than the kernels for a few rows take."""
_NOISE_VALUES = 8191
"""A prime, so that rows of any usual width differ."""
_LARGEST_TERM = 256
"""The residual of a deep model still fits in float16 if every sublayer adds this much."""


def is_repeatable(ops: Ops) -> bool:
    """On a CPU, torch's sums and products depend on the number of threads, which changes with a rank's neighbours."""
    return ops.device.type != "cpu" or (isinstance(ops, TunedOps) and set(ops.avoided) <= set(ops.exact_paths))


class _NoisyGroup(Group):
    """Takes a checksum of all that the rank would send, and answers with fixed noise. It needs no peer.

    So each sublayer is seen on its own, with inputs that are finite and varied whatever came before. No later layer
    can round a fault away, and one NaN cannot blind the layers after it.
    """

    def __init__(self, real: Group, noise: Tensor) -> None:
        super().__init__(real.rank, real.size)
        self.checksums: list[Tensor] = []
        self._real, self._noise = real, noise
        self._factors = functools.cache(lambda count: torch.arange(1, 2 * count, 2, device=noise.device))

    def record(self, x: Tensor) -> None:
        """Sums the bits as integers, which is exact in any order. Odd factors let no change of one value cancel."""
        self._real.check()
        if x.numel():
            bits = x.flatten().view(torch.int16 if x.itemsize == 2 else torch.int32)
            self.checksums.append((bits * self._factors(bits.numel())).sum())

    def all_reduce(self, x: Tensor) -> Tensor:
        self.record(x)
        # Some terms are sums of squares, which must keep their sign and roughly their size.
        own = x.nan_to_num().clamp_(-_LARGEST_TERM, _LARGEST_TERM)
        return own.add_(self._noise_like(x, x.shape[1]).copysign_(own))

    def all_gather(self, parts: Sequence[Tensor], widths: Sequence[int]) -> Tensor:
        for part in parts:
            self.record(part)
        return self._noise_like(parts[0], sum(widths))

    def has_boards(self, words: int) -> bool:
        # Whatever the real group has, so that a digest does not depend on the transport.
        return True

    def publish(self, own: Tensor, whole: Tensor) -> None:
        self.record(own)
        whole.copy_(self._noise_like(whole, whole.shape[1]))

    def _noise_like(self, x: Tensor, width: int) -> Tensor:
        count = len(x) * width
        noise = self._noise.roll(len(self.checksums)).to(x.dtype).repeat(-(-count // _NOISE_VALUES))
        return noise[:count].view(len(x), width)


class _Stopwatch:
    """Times a rank's own work. A GPU may still be running the step before, so there the device keeps the time."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2 if device.type == "cuda" else 0)]
        self._times: list[float] = []

    def mark(self) -> None:
        if self._events:
            self._events[len(self._times)].record()
        self._times.append(time.monotonic())

    def seconds(self) -> float:
        """From the first mark to the second, once the device has passed both."""
        if self._events:
            return float(self._events[0].elapsed_time(self._events[1])) / 1e3
        return self._times[1] - self._times[0]


class CanaryResult:
    """It can be read once the device has finished the canary's step."""

    def __init__(self, checksums: Tensor, stopwatch: _Stopwatch) -> None:
        self._checksums, self._stopwatch = checksums, stopwatch

    def report(self, response: pb.StepResponse) -> None:
        response.canary_digest = hashlib.blake2b(self._checksums.numpy().tobytes(), digest_size=16).digest()
        response.canary_s = self._stopwatch.seconds()


class Canary:
    """A short prompt, and a decode after it, which takes other kernels. Nothing in it is recorded or replayed.

    It has inputs, a cache and a state of its own, so it disturbs no step. The spare block would not do: cache groups
    share that block, so the decode would read what other layers wrote. All three are dropped with this object, and a
    GPU finds room for them in what is kept for a step's activations. With LoRA it has a made-up adapter too, so its
    digest does not depend on what the slots hold.
    """

    def __init__(self, decoder: Decoder, wanted: pb.Slice, pooler: Pooler | None = None) -> None:
        self._decoder, self._ops, self._pooler = decoder, decoder.ops, pooler
        device, rows, plan = self._ops.device, decoder.model.embedding_rows, decoder.cache_plan
        most = _CPU_PROMPT_TOKENS if device.type == "cpu" else _GPU_PROMPT_TOKENS
        length = max(min(most, wanted.max_num_batched_tokens, wanted.max_model_len - 1), 1)
        # The rank would embed any other token as zeros.
        own = split(rows, wanted.size, ALIGNMENT)[wanted.rank] or range(rows)
        self._token_ids = [own[len(own) * (index + 1) // (length + 2)] for index in range(length + 1)]
        limits = pb.Slice(max_num_seqs=1, max_num_batched_tokens=length, max_model_len=length + 1, vocab_size=rows)
        self._adapters = AdapterSlots.made_up(decoder.targets, self._ops) if decoder.targets else None
        limits.lora.slots = 1
        num_blocks = self._blocks_for(length + 1)
        self._cache = CacheStore(plan, self._ops, num_blocks)
        self._states = StateStore(decoder.state_specs, device, 1) if decoder.state_specs else None
        named_states = StateInputs(limits, 1, device) if self._states else None
        self._inputs = InputBuffer(limits, num_blocks, device, groups=plan.groups, states=named_states)

    def launch(self, real: Group, staging: Staging) -> CanaryResult:
        """Waits for nothing. `real` is only asked whether the epoch has been aborted."""
        decoder, length = self._decoder, len(self._token_ids) - 1
        group = _NoisyGroup(real, staging.upload(_noise()))
        stopwatch = _Stopwatch(self._ops.device)
        stopwatch.mark()
        self._record_result(self._forward(decoder, range(length), group, staging), group, staging)
        if self._ops.device.type == "cpu":
            # Reading every weight again would double the cost, and run no other kernel.
            group.record(self._forward(decoder.abridged(), range(length, length + 1), group, staging))
        else:
            self._record_result(self._forward(decoder, range(length, length + 1), group, staging), group, staging)
        stopwatch.mark()
        return CanaryResult(staging.download(torch.stack(group.checksums)), stopwatch)

    def _record_result(self, hidden: Tensor, group: _NoisyGroup, staging: Staging) -> None:
        if self._pooler and not self._pooler.takes_logits:
            group.record(self._pooler.pool_whole(hidden, staging))
        else:
            group.record(self._decoder.logits(hidden, group))

    def _forward(self, decoder: Decoder, positions: range, group: Group, staging: Staging) -> Tensor:
        """The last hidden state of the last of those positions."""

        def packed(*values: int) -> bytes:
            return np.array(values, "<i4").tobytes()

        step = pb.StepRequest(
            token_ids=packed(*self._token_ids[positions.start : positions.stop]),
            query_lens=packed(len(positions)),
            context_lens=packed(positions.stop),
            block_tables=packed(*range(self._blocks_for(positions.stop))),
            sampled=packed(0),
            state_sources=packed(0 if positions.start else -1),
            state_stores=packed(len(positions) - 1, 0),
            adapter_slots=packed(0) if self._adapters else b"",
        )
        inputs = self._inputs.fill(step, torch.zeros(0, dtype=torch.int32, device=self._ops.device), staging)
        adapters = step_adapters(self._adapters, inputs)
        context = StepContext(self._ops, group, self._cache, inputs.layouts, self._states, inputs.states, {}, adapters)
        return decoder.forward(inputs.token_ids, context, inputs.sampled_rows)

    def _blocks_for(self, tokens: int) -> int:
        return self._decoder.cache_plan.groups * -(-tokens // BLOCK_SIZE)


def launch_encoder_canary(
    encoder: Encoder, pooler: Pooler, wanted: pb.Slice, real: Group, staging: Staging
) -> CanaryResult:
    """Two short sequences, with both token types. An encoder has no collectives, so only its results are seen."""
    most = _CPU_PROMPT_TOKENS if encoder.ops.device.type == "cpu" else _GPU_PROMPT_TOKENS
    length, rows = min(most, wanted.max_model_len), encoder.model.embedding_rows
    token_ids = [rows * (index + 1) // (length + 2) for index in range(length + 1)]
    columns = token_ids, [*range(length), 0], [index % 2 for index in range(length + 1)], [0, length, length + 1]
    ids, positions, types, starts = (staging.upload(np.array(column, np.int32)) for column in columns)
    group, stopwatch = _NoisyGroup(real, staging.upload(_noise())), _Stopwatch(encoder.ops.device)
    stopwatch.mark()
    group.record(hidden := encoder.encode(ids, positions, types, starts, length))
    group.record(pooler.pool_whole(hidden, staging))
    stopwatch.mark()
    return CanaryResult(staging.download(torch.stack(group.checksums)), stopwatch)


@functools.cache
def _noise() -> np.ndarray:
    """Values between -0.5 and 0.5, none of them 0. They come from a hash, which no library's version changes."""
    values = np.frombuffer(hashlib.shake_128(b"canary").digest(2 * _NOISE_VALUES), "<i2")
    return np.array((values | 1) / 2**16, np.float32)
