"""Packs a batch into the message that every rank gets."""

import math
from array import array

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.batcher import Chunk, blocks_for

_HOTTEST = 1e30
"""Still finite as a float32."""


def encode_step(epoch: pb.Epoch, number: int, batch: list[Chunk]) -> pb.StepRequest:
    """Also records in each sampled sequence where its token will be, for the next step to refer to."""
    token_ids, block_tables, sampled = array("i"), array("i"), array("i")
    penalties = []
    scored_rows, scored_token_ids, scored_logprobs = array("i"), array("i"), array("i")
    bias_samples, bias_token_ids, bias_values = array("i"), array("i"), array("f")
    for index, (sequence, start, stop, samples, scored) in enumerate(batch):
        request, sampling = sequence.request, sequence.request.sampling
        if scored:
            scored_rows.extend(len(token_ids) + position - start for position in scored)
            scored_token_ids += sequence.tokens[scored.start + 1 : scored.stop + 1]
            scored_logprobs.extend([sampling.prompt_logprobs or 0] * len(scored))
        token_ids += sequence.token_range(start, stop)
        block_tables += sequence.blocks[: blocks_for(stop)]
        if not samples:
            continue
        too_short = stop - len(request.prompt) < sampling.min_tokens
        if sampling.logit_bias or too_short:
            biases = {**sampling.logit_bias, **dict.fromkeys(request.end_token_ids if too_short else (), -math.inf)}
            bias_samples.extend([len(sampled)] * len(biases))
            bias_token_ids.extend(biases)
            bias_values.extend(biases.values())
        if sampling.has_penalties:
            penalties.append(
                pb.Penalties(
                    sample=len(sampled),
                    presence=sampling.presence_penalty,
                    frequency=sampling.frequency_penalty,
                    repetition=sampling.repetition_penalty,
                    token_ids=sequence.token_range(0, stop).tobytes(),
                    prompt_len=len(request.prompt),
                )
            )
        sequence.sample_index = len(sampled)
        sampled.append(index)
    requests = [batch[index].sequence.request for index in sampled]
    settings = [request.sampling for request in requests]
    rope_lens = [chunk.sequence.rope_len for chunk in batch] if batch[0].sequence.rope_switch else []
    return pb.StepRequest(
        epoch=epoch,
        step=number,
        token_ids=token_ids.tobytes(),
        query_lens=array("i", [chunk.stop - chunk.start for chunk in batch]).tobytes(),
        context_lens=array("i", [chunk.stop for chunk in batch]).tobytes(),
        rope_lens=array("i", rope_lens).tobytes(),
        block_tables=block_tables.tobytes(),
        sampled=sampled.tobytes(),
        temperatures=array("f", [0 if s.is_greedy else min(s.temperature, _HOTTEST) for s in settings]).tobytes(),
        top_ks=array("i", [min(max(s.top_k, 0), 2**31 - 1) for s in settings]).tobytes(),
        top_ps=array("f", [s.top_p for s in settings]).tobytes(),
        min_ps=array("f", [s.min_p for s in settings]).tobytes(),
        seeds=array("Q", [request.seed % 2**64 for request in requests]).tobytes(),
        logprobs=array("i", [-1 if s.logprobs is None else s.logprobs for s in settings]).tobytes(),
        penalties=penalties,
        bias_samples=bias_samples.tobytes(),
        bias_token_ids=bias_token_ids.tobytes(),
        bias_values=bias_values.tobytes(),
        scored_rows=scored_rows.tobytes(),
        scored_token_ids=scored_token_ids.tobytes(),
        scored_logprobs=scored_logprobs.tobytes(),
        awaits_masks=any(s.constraint for s in settings),
    )
