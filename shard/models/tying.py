"""Where a model whose config ties its embeddings really keeps its embedding table and its output matrix."""

import torch

from phalanx.shard.weights.checkpoint import Checkpoint


def find_tied(
    checkpoint: Checkpoint, table: str, head: str, shape: tuple[int, int], rows: range, dtype: torch.dtype
) -> tuple[str, str]:
    """The tensors from which a rank reads its `rows` of each. They are one and the same if one copy will do.

    As in transformers, either may stand for the other if it is missing, and if both are saved then each is used.
    Fine-tuning tools often train the two apart and leave the config as it was. Sharing changes no value, so ranks
    need not agree on it.
    """
    if not checkpoint.has(head):
        return table, table
    if not checkpoint.has(table):
        return head, head
    return table, table if checkpoint.has_same_rows(table, head, shape, rows, dtype) else head
