"""The later steps of a run on a CPU, if rank 0 has nothing to do but to sample them.

Each step's weights push the interpreter out of the processor's caches, after which a Python call costs about 10 µs,
and a kind of torch, numpy or protobuf call several times that. Every core waits meanwhile. So this loop makes only
calls that were prepared for it.
"""

import time
from array import array
from collections.abc import Callable

from torch import Tensor

from phalanx.shard.runner.inputs import InputBuffer
from phalanx.shard.runner.launched import Launched
from phalanx.shard.runner.sampling.sampler import BoundSampler


def finish_run(
    launched: Launched, inputs: InputBuffer, forward: Callable[[], Tensor], sampler: BoundSampler | None
) -> None:
    """Follows the first step's samples. `forward` is that step's recording. Only rank 0 has a `sampler`."""
    step, group, staging, samples = launched.step, launched.group, launched.staging, launched.samples
    # Sampling and the broadcast both write to this tensor.
    broadcast, tokens = group.bind_broadcast(samples.last), samples.last.numpy().data
    ends, positions = set(step.run.end_token_ids), array("i", step.context_lens)
    unended = [sequence for sequence in range(len(tokens)) if tokens[sequence] not in ends]
    found, largest, clock = array("i"), array("f"), time.monotonic
    started_s, sampling_s = clock() - group.waited_s, 0.0
    for index in range(1, step.run.steps):
        inputs.advance(index, tokens, staging)
        forward()
        if sampler:
            sampling_s -= clock()
            for row, position in enumerate(positions):
                sampler.positions[row] = position + index
            sampler.run()
            largest.extend(sampler.largest)
            sampling_s += clock()
        broadcast()
        found.extend(tokens)
        if ends and not (unended := [sequence for sequence in unended if tokens[sequence] not in ends]):
            break
    launched.compute_s += clock() - group.waited_s - started_s - sampling_s
    samples.extend(found)
    if sampler:
        launched.add_host_tokens(found, largest)
