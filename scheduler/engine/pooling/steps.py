"""The pooling part of a step, and of its result.

The scheduler keeps each sequence's running sums, and sends them with its next chunk. So a fault or a preemption loses
none of them, and a sequence has only one chunk that adds to them in flight.
"""

import math
from array import array
from collections.abc import Iterator, Mapping

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.batch import Batch, Chunk


def describe_pooling(step: pb.StepRequest, batch: Batch) -> None:
    """Adds an entry for each chunk that has positions to pool, and notes those chunks in the batch."""
    for index, chunk in enumerate(batch.chunks, len(batch.followers)):
        sequence = chunk.sequence
        if (task := sequence.request.task) and chunk.stop > sequence.sums.stop:
            batch.pooled.append(chunk)
            step.pooling.add(
                sequence=index,
                first_position=sequence.sums.stop,
                sums=sequence.sums.data,
                finishes=chunk.stop == sequence.length,
                second_segment_start=task.second_segment_start,
            )


def encode_whole_prompts(step: pb.StepRequest, batch: Batch) -> None:
    """An encoder's step has no tables and no samples, and refers to nothing in the step before it."""
    step.token_ids = b"".join([chunk.sequence.request.prompt for chunk in batch.chunks])
    step.query_lens = step.context_lens = array("i", batch.query_lens).tobytes()


def read_pooled(batch: Batch, results: Mapping[int, pb.StepResponse]) -> Iterator[tuple[Chunk, bytes]]:
    """Each pooled chunk with its sums or its vector. An encoder's ranks each answer for a share of the sequences."""
    answers = [result.pooled[:] for result in results.values() if result.pooled]
    return zip(batch.pooled, (max(each, key=len) for each in zip(*answers, strict=True)), strict=True)


def is_finite(vector: bytes) -> bool:
    # Python adds in float64, where finite float32 numbers cannot overflow.
    return math.isfinite(sum(memoryview(vector).cast("f")))
