"""The model's own log-probabilities, before penalties and temperature."""

import numpy as np
from torch import Tensor

from phalanx.protos import MAX_LOGPROBS
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.device.staging import Staging
from phalanx.shard.runner.inputs import Ints


class Logprobs:
    """Queued on the device when it is made, and readable once `staging` is done."""

    def __init__(self, logits: Tensor, token_ids: Tensor, wanted: Ints, staging: Staging) -> None:
        """For each row of logits, `wanted` has the number of likeliest tokens to report, or -1 to skip the row."""
        self._wanted = wanted[wanted >= 0]
        rows = staging.upload(np.flatnonzero(wanted >= 0))
        values = logits.index_select(0, rows).log_softmax(-1)
        # Always as many, so that the order of ties does not depend on what the other rows want.
        top = values.topk(min(MAX_LOGPROBS if self._wanted.any() else 0, values.shape[1]))
        chosen = values.gather(1, token_ids.index_select(0, rows).long()[:, None])
        ranks = (values > chosen).sum(-1) + 1
        self._columns = [staging.download(column) for column in (chosen, ranks, top.indices, top.values)]

    def read(self) -> list[pb.Logprobs]:
        rows = zip(self._wanted, *(column.tolist() for column in self._columns), strict=True)
        return [
            pb.Logprobs(logprob=logprob, rank=rank, top_token_ids=top_ids[:count], top_logprobs=top_values[:count])
            for count, (logprob,), rank, top_ids, top_values in rows
        ]
