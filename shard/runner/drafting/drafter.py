"""What a runner needs of a draft model or a prediction head."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.shard.cache.spec import CachePlan
from phalanx.shard.cache.state_spec import StateSpec
from phalanx.shard.collectives.group import Group
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.rope_table import RopeTable


class DrafterError(ConfigError):
    """The slice cannot work with its drafter, and may work without."""


class Drafter(Protocol):
    """One rank's slice of the network alone. The caller keeps its cache, replays its passes and samples its logits."""

    @property
    def cache_plan(self) -> CachePlan:
        """Of its own layers only. The context of `forward` has a cache of this plan, apart from the model's."""

    @property
    def state_specs(self) -> Mapping[int, StateSpec]:
        """Its recurrent layers. A head must have none."""

    @property
    def rope(self) -> RopeTable: ...

    def forward(self, token_ids: Tensor, hidden: Tensor | None, context: StepContext, rows: Tensor | None) -> Tensor:
        """Extends its cache by token_ids [T], and returns the last hidden states of `rows`, or of all tokens.

        A head also gets `hidden` [T, hidden size], which it must not change. For each token, that is the state that
        predicted it: the model's after its final norm, or for a guess what this method returned.

        It may call only ops and collectives, so that it can be replayed. `rows` may be empty.
        """

    def logits(self, hidden: Tensor, group: Group) -> Tensor:
        """[R, hidden size] -> [R, embedding rows] on rank 0."""
