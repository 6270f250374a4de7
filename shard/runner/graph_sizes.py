"""The sizes that a step is padded to, so that a few CUDA graphs serve all short steps."""

from collections.abc import Sequence
from typing import NamedTuple

from phalanx.protos import shard_pb2 as pb

_DECODE_BATCHES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
# Beyond these the device takes longer over a step than Python takes to launch it.
_PREFILL_TOKENS = (8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
# Attention starts programs for empty sequences too, and splits a long context less the more sequences there are.
_PREFILL_SEQUENCES = (64, 512)


class Size(NamedTuple):
    kind: str
    """decode if every sequence has one token, and otherwise prefill."""
    tokens: int
    sequences: int

    @property
    def path(self) -> str:
        """All graphs of a kind are trusted or avoided together."""
        return f"graphs:{self.kind}"

    def __str__(self) -> str:
        return f"{self.kind}:{self.tokens}:{self.sequences}"


class DraftSize(Size):
    """A drafter's graphs are trusted or avoided apart from the model's."""

    @property
    def path(self) -> str:
        return f"graphs:draft-{self.kind}"

    def __str__(self) -> str:
        return f"draft-{super().__str__()}"


def graph_sizes(limits: pb.Slice, prefill: bool) -> list[Size]:
    """Decodes first, and each kind in ascending order. A step that fits none runs without a graph."""
    most_sequences = min(limits.max_num_seqs, limits.max_num_batched_tokens)
    sizes = [Size("decode", batch, batch) for batch in _up_to(_DECODE_BATCHES, most_sequences)]
    for tokens in _up_to(_PREFILL_TOKENS, limits.max_num_batched_tokens) if prefill else []:
        sizes += [Size("prefill", tokens, count) for count in _up_to(_PREFILL_SEQUENCES, min(tokens, most_sequences))]
    return [size for size in sizes if size.kind == "decode" or size.tokens > 1]


def _up_to(steps: Sequence[int], limit: int) -> list[int]:
    largest = min(limit, steps[-1])
    return [*(step for step in steps if step < largest), largest]


def smallest_fit(sizes: Sequence[Size], tokens: int, sequences: int) -> Size | None:
    kind = "decode" if tokens == sequences else "prefill"
    return next((s for s in sizes if s.tokens >= tokens and s.sequences >= sequences and s.kind == kind), None)


def commonest_first(sizes: Sequence[Size]) -> list[Size]:
    """First requests come a few at a time, so they meet small decodes, and prompts with few sequences beside them."""

    def rarity(size: Size) -> tuple[bool, float]:
        return size.sequences > _PREFILL_SEQUENCES[0], size.tokens if size.kind == "decode" else size.tokens / 16

    return sorted(sizes, key=rarity)
