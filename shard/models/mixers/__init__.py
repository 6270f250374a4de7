"""A *mixer* is the part of a layer that combines tokens. Each kind has one file here: its spec, loading and forward.

A mixer must give the same bits in prefill and in decode, at any chunk size, because recovery prefills tokens that were
first decoded.
"""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor

from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.ops import Ops
from phalanx.shard.cache.spec import CacheSpec, VectorSpec
from phalanx.shard.cache.state_spec import StateSpec
from phalanx.shard.models.context import StepContext

if TYPE_CHECKING:
    from phalanx.shard.models.load import WeightReader


class RankShare(NamedTuple):
    """What decides a rank's part of a mixer."""

    ops: Ops
    rank: int
    size: int
    balances_heads: bool
    """Whether a rank may take several runs of heads, to even out the work."""


class Mixer(Protocol):
    def forward(self, x: Tensor, context: StepContext) -> Tensor:
        """Takes the normed input [T, hidden size], extends its cache, and gives every rank the whole output."""


class MixerSpec(Protocol):
    """A frozen dataclass with one layer's settings, which a family reads from config.json."""

    def load(self, reader: "WeightReader", layer: int) -> Mixer: ...

    def cache_spec(self, share: RankShare) -> CacheSpec | VectorSpec | StateSpec | None:
        """None if the mixer keeps nothing, and reads an earlier layer's cache."""

    def add_trials(self, subject: Subject, share: RankShare) -> Subject:
        """Adds what the kernel self-check must try for this mixer."""
