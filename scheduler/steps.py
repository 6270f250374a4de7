"""Packs a batch into the message that every rank gets."""

from array import array

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.batcher import Chunk, blocks_for


def encode_step(epoch: pb.Epoch, number: int, batch: list[Chunk]) -> pb.StepRequest:
    """Also records in each sampled sequence where its token will be, for the next step to refer to."""
    token_ids, block_tables, sampled = array("i"), array("i"), array("i")
    penalties = []
    for index, (sequence, start, stop, samples) in enumerate(batch):
        token_ids += sequence.token_range(start, stop)
        block_tables += sequence.blocks[: blocks_for(stop)]
        if not samples:
            continue
        if (sampling := sequence.request.sampling).has_penalties:
            penalties.append(
                pb.Penalties(
                    sample=len(sampled),
                    presence=sampling.presence_penalty,
                    frequency=sampling.frequency_penalty,
                    repetition=sampling.repetition_penalty,
                    token_ids=sequence.token_range(0, stop).tobytes(),
                    prompt_len=len(sequence.request.prompt),
                )
            )
        sequence.sample_index = len(sampled)
        sampled.append(index)
    requests = [batch[index].sequence.request for index in sampled]
    settings = [request.sampling for request in requests]
    return pb.StepRequest(
        epoch=epoch,
        step=number,
        token_ids=token_ids.tobytes(),
        query_lens=array("i", [chunk.stop - chunk.start for chunk in batch]).tobytes(),
        context_lens=array("i", [chunk.stop for chunk in batch]).tobytes(),
        block_tables=block_tables.tobytes(),
        sampled=sampled.tobytes(),
        temperatures=array("f", [0 if s.is_greedy else s.temperature for s in settings]).tobytes(),
        top_ks=array("i", [max(s.top_k, 0) for s in settings]).tobytes(),
        top_ps=array("f", [s.top_p for s in settings]).tobytes(),
        min_ps=array("f", [s.min_p for s in settings]).tobytes(),
        seeds=array("Q", [request.seed % 2**64 for request in requests]).tobytes(),
        logprobs=array("i", [-1 if s.logprobs is None else s.logprobs for s in settings]).tobytes(),
        penalties=penalties,
    )
