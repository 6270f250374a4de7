"""All that a pooling model computes after its last layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.formats.sentence_model import Pooling
from phalanx.formats.text_config import text_config
from phalanx.kernels.ops import Ops
from phalanx.shard.device.staging import Staging
from phalanx.shard.held.manifest import Manifest
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.pooling.modes import PooledChunk, RunningSums
from phalanx.shard.models.pooling.projections import PooledProjection, read_projections
from phalanx.shard.weights.checkpoint import Checkpoint


class PooledResults:
    """A step's finished vectors and running sums. They can be read once the device has finished that step."""

    def __init__(self, count: int) -> None:
        self._parts: list[tuple[Sequence[int], Sequence[bytes], Tensor]] = []
        self._count = count

    def add(self, entries: Sequence[int], rows: Tensor, staging: Staging, headers: Sequence[bytes] = ()) -> None:
        """float32 `rows` has one row for each of those entries of the step."""
        self._parts.append((entries, headers or [b""] * len(entries), staging.download(rows)))

    def read(self) -> list[bytes]:
        """Empty for an entry that was not added."""
        results = [b""] * self._count
        for entries, headers, rows in self._parts:
            for entry, header, row in zip(entries, headers, rows.numpy(), strict=True):
                results[entry] = header + row.tobytes()
        return results


class Pooler:
    def __init__(
        self,
        pooling: Pooling,
        model: Architecture,
        config: Mapping[str, Any],
        checkpoint: Checkpoint | Manifest,
        ops: Ops,
    ) -> None:
        if model.foreign_config:
            raise ConfigError("A model that runs through transformers' code cannot give embeddings or scores.")
        self._pooling, self._ops = pooling, ops
        self.takes_logits = pooling.head == "tokens"
        """Whether `finish` takes the logits of the last token in place of its hidden state."""
        self.takes_one_row = pooling.modes == ("lasttoken",) or (pooling.modes == ("cls",) and bool(model.encoder))
        """Whether the step that finishes a sequence has the only row that counts, so that no sums are needed."""
        self.takes_first_row = pooling.modes == ("cls",)
        if isinstance(checkpoint, Manifest):
            self.projections: list[PooledProjection] = checkpoint.get("pooler")
            return
        if self.takes_logits:
            _check_tokens_head(pooling, model, config, checkpoint)
        self.projections = read_projections(pooling, model, checkpoint, ops)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for projection in self.projections for tensor in projection.tensors)

    def finish(self, vectors: Tensor) -> Tensor:
        """[N, width] -> float32 [N, `Pooling.width`], in memory that no replay overwrites."""
        if self.takes_logits:
            true, false = self._pooling.true_token_id, self._pooling.false_token_id
            scores = vectors[:, true, None].to(torch.float32, copy=True)
            return scores if false is None else scores - vectors[:, false, None].float()
        vectors = vectors.to(torch.float32, copy=True)
        for projection in self.projections:
            vectors = projection.forward(self._ops, vectors)
        return vectors

    def pool_whole(self, hidden: Tensor, staging: Staging) -> Tensor:
        """The result for one sequence that has these rows and no others. Not for a pooler that `takes_logits`."""
        chunk = PooledChunk(range(len(hidden)), 0, b"", finishes=True)
        return self.finish(RunningSums(self._ops, self._pooling.modes, hidden, [chunk], staging).vectors())

    def fold(self, hidden: Tensor, chunks: Mapping[int, PooledChunk], results: PooledResults, staging: Staging) -> None:
        """Adds rows of `hidden` [T, hidden size] to running sums. `chunks` are by their entry in the step."""
        for finishes in (True, False):
            if not (entries := [entry for entry, chunk in chunks.items() if chunk.finishes == finishes]):
                continue
            sums = RunningSums(self._ops, self._pooling.modes, hidden, [chunks[entry] for entry in entries], staging)
            if finishes:
                results.add(entries, self.finish(sums.vectors()), staging)
            else:
                results.add(entries, torch.cat(sums.totals, 1), staging, list(map(sums.header, range(len(entries)))))


def _check_tokens_head(
    pooling: Pooling, model: Architecture, config: Mapping[str, Any], checkpoint: Checkpoint
) -> None:
    if pooling.modes != ("lasttoken",) or pooling.dense or model.encoder:
        raise ConfigError("A score from the logits of tokens needs a decoder that pools its last token, and no Dense.")
    if max(pooling.true_token_id or 0, pooling.false_token_id or 0) >= model.embedding_rows:
        raise ConfigError(f"The tokens that give the score must have ids below {model.embedding_rows:,}.")
    # A pooling model loads without its output matrix, and the embedding would then stand in for it.
    is_untied = text_config(config).get("tie_word_embeddings", config.get("tie_word_embeddings")) is False
    output = f"{model.names.output}."
    if is_untied and not (checkpoint.is_dummy or any(output in name for name in checkpoint.names)):
        raise ConfigError(f"The checkpoint lacks {output}weight, whose logits are this model's score.")
