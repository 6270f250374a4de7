"""The language model of Qwen3.5 and 3.6: a dense Qwen3-Next, with four input projections in each Gated DeltaNet."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.families import qwen3_next, qwen3_vl


def describe(config: Mapping[str, Any]) -> Architecture:
    return replace(qwen3_next.describe_dense(config, is_grouped=False), names=qwen3_vl.NAMES)
