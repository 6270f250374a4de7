"""From logits to tokens, on rank 0."""

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels.ops import Ops, Sampling
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.inputs import Ints, ints, resolve_tokens


def sample(ops: Ops, logits: Tensor, step: pb.StepRequest, previous: Ints) -> Tensor:
    """float32 [R, vocabulary] -> int32 [R]. The logits are left as they are."""
    if step.penalties:
        logits = logits.clone()
        for penalties in step.penalties:
            _penalise(logits[penalties.sample], penalties, previous)

    def column(packed: bytes, dtype: str) -> Tensor:
        return torch.from_numpy(np.frombuffer(packed, dtype).copy()).to(ops.device)

    sampling = Sampling(
        temperatures=column(step.temperatures, "<f4"),
        top_ks=column(step.top_ks, "<i4"),
        top_ps=column(step.top_ps, "<f4"),
        min_ps=column(step.min_ps, "<f4"),
        seeds=column(step.seeds, "<i8"),
        positions=torch.from_numpy(ints(step.context_lens)[ints(step.sampled)]).to(ops.device),
    )
    return ops.sample(logits, sampling)


def _penalise(logits: Tensor, penalties: pb.Penalties, previous: Ints) -> None:
    token_ids = resolve_tokens(penalties.token_ids, previous)
    if penalties.repetition != 1:
        seen = torch.from_numpy(np.unique(token_ids)).to(logits.device)
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / penalties.repetition, values * penalties.repetition)
    generated, counts = np.unique(token_ids[penalties.prompt_len :], return_counts=True)
    amounts = torch.from_numpy(penalties.presence + penalties.frequency * counts).to(logits)
    logits[torch.from_numpy(generated).to(logits.device)] -= amounts


def logprobs(logits: Tensor, token_ids: Ints, step: pb.StepRequest) -> list[pb.Logprobs]:
    """For the samples that ask for them. Row by row, so that no sum depends on the batch."""
    wanted = ints(step.logprobs)
    results = []
    for row in np.flatnonzero(wanted >= 0):
        values = logits[row].log_softmax(-1)
        top = values.topk(min(int(wanted[row]), len(values)))
        results.append(
            pb.Logprobs(
                logprob=float(values[token_ids[row]]),
                top_token_ids=top.indices.tolist(),
                top_logprobs=top.values.tolist(),
            )
        )
    return results
