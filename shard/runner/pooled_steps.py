"""Steps that give vectors or scores in place of tokens."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from phalanx.shard.device.staging import Staging
from phalanx.shard.models.encoders.encoder import Encoder
from phalanx.shard.models.pooling.modes import PooledChunk
from phalanx.shard.models.pooling.pooler import PooledResults, Pooler
from phalanx.shard.runner.inputs import indices


def make_pooled(step: pb.StepRequest) -> None:
    """Has a step from warmup.py finish all its sequences, and sample none."""
    step.sampled = step.scored_rows = b""
    step.pooling.extend(pb.PoolingEntry(sequence=index, finishes=True) for index in range(len(step.query_lens) // 4))


def finishing_sequences(step: pb.StepRequest) -> list[int]:
    """Also checks that the step asks for nothing but pooling."""
    if step.sampled or step.scored_rows or step.images.rows or step.HasField("run") or step.HasField("drafting"):
        raise ValueError(f"Step {step.step} is a pooling model's, and can have no samples, scores or images.")
    sequences = [entry.sequence for entry in step.pooling]
    if sequences != sorted(set(sequences)) or max(sequences, default=0) >= len(step.query_lens) // 4:
        raise ValueError(f"Step {step.step} has a pooled sequence out of range.")
    return [entry.sequence for entry in step.pooling if entry.finishes]


def pool_decoded(step: pb.StepRequest, hidden: Tensor, pooler: Pooler, staging: Staging) -> PooledResults:
    """For a decoder's rank 0. If the pooler `takes_one_row`, `hidden` has that row for each sequence that finishes."""
    results = PooledResults(len(step.pooling))
    if not pooler.takes_one_row:
        starts, ends, chunks = [0, *accumulate(array("i", step.query_lens))], array("i", step.context_lens), {}
        for number, entry in enumerate(step.pooling):
            rows = range(starts[entry.sequence], starts[entry.sequence + 1])
            chunks[number] = _chunk(entry, rows, ends[entry.sequence])
        pooler.fold(hidden, chunks, results, staging)
    elif finishing := [number for number, entry in enumerate(step.pooling) if entry.finishes]:
        results.add(finishing, pooler.finish(hidden), staging)
    return results


def _chunk(entry: pb.PoolingEntry, rows: range, end: int) -> PooledChunk:
    """`end` is the position that follows the sequence's rows."""
    added = rows[max(entry.first_position - (end - len(rows)), 0) :] or rows[:0]
    return PooledChunk(added, end - len(added), entry.sums, entry.finishes)


def share_of(lengths: Sequence[int], rank: int, size: int) -> range:
    """The consecutive sequences that a rank encodes. Each goes to the rank whose part of the tokens has its middle."""
    # Scaled by twice the size, so that they are whole numbers.
    middles = [size * (2 * end - length) for end, length in zip(accumulate(lengths), lengths, strict=True)]
    return range(bisect_left(middles, 2 * sum(lengths) * rank), bisect_left(middles, 2 * sum(lengths) * (rank + 1)))


def encode(
    step: pb.StepRequest, encoder: Encoder, pooler: Pooler, limits: pb.Slice, group: Group, staging: Staging
) -> PooledResults:
    """Runs this rank's share of an encoder's step. Ranks exchange nothing, so no bit depends on their number."""
    token_ids = indices(step.token_ids, encoder.model.embedding_rows)
    all_lengths = array("i", step.query_lens).tolist()
    if not (
        0 < min(all_lengths) <= max(all_lengths) <= limits.max_model_len
        and len(token_ids) == sum(all_lengths) <= limits.max_num_batched_tokens
    ):
        raise ValueError(f"Step {step.step} has a length out of range.")
    if len(finishing_sequences(step)) != len(all_lengths):
        raise ValueError(f"Step {step.step} is an encoder's, and must finish each of its sequences.")
    results = PooledResults(len(all_lengths))
    if not (share := share_of(all_lengths, group.rank, group.size)):
        return results
    entries, lengths = step.pooling[share.start : share.stop], all_lengths[share.start : share.stop]
    starts, skipped = [0, *accumulate(lengths)], sum(all_lengths[: share.start])
    positions = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    seconds = np.repeat([entry.second_segment_start or limits.max_model_len for entry in entries], lengths)
    columns = token_ids[skipped : skipped + starts[-1]], positions, positions >= seconds, starts
    ids, places, types, query_starts = (staging.upload(np.asarray(column, np.int32)) for column in columns)
    chunks = {
        number: _chunk(entry, range(start, start + length), length)
        for number, entry, start, length in zip(share, entries, starts[:-1], lengths, strict=True)
    }
    if not pooler.takes_one_row:
        pooler.fold(encoder.encode(ids, places, types, query_starts, max(lengths)), chunks, results, staging)
        return results
    rows = [chunk.rows.start for chunk in chunks.values()] if pooler.takes_first_row else np.subtract(starts[1:], 1)
    hidden = encoder.encode(ids, places, types, query_starts, max(lengths), staging.upload(np.asarray(rows, np.int32)))
    results.add(share, pooler.finish(hidden), staging)
    return results
