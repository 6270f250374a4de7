"""What a plan says. Its fields are those of `phalanx plan --json`."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RankPlan:
    rank: int
    weight_bytes: int
    """With norms, routers, the image tower and the drafter."""
    tower_bytes: int
    rope_bytes: int
    drafter_cache_bytes: int
    """The cache of a draft model or a prediction head."""
    adapter_bytes: int
    """The slots for LoRA adapters."""
    cache_bytes_per_token: int
    """Over all layers, for a token that is still inside every window."""
    cache_bytes_per_old_token: int
    """For a token that every sliding window has passed."""
    state_bytes_per_sequence: int
    """One recurrent state. A running sequence holds two."""
    step_bytes: int | None
    """On a GPU, an estimate of the largest step, with CUDA graphs and NCCL's buffers."""
    cache_bytes: int | None
    """The room for the KV cache and the states, if it is known."""
    fits_two_sets: bool | None
    """Whether an update's weights fit beside the old ones, if the GPU's size is known."""


@dataclass
class Plan:
    """It is filled in as far as the model allows. None stands for what is not known."""

    model: str
    model_type: str | None = None
    supported: bool = False
    native: bool = False
    """Whether Phalanx's own code runs the model, and not transformers'."""
    task: str | None = None
    """generate, embed or score"""
    fits: bool | None = None
    reason: str | None = None
    """Why `serve` would refuse it."""
    device: str | None = None
    dtype: str | None = None
    gpu_memory_bytes: int | None = None
    tensor_parallel_size: int | None = None
    ranks: list[RankPlan] = field(default_factory=list)
    cache_tokens: int | None = None
    """The tokens of all requests together, if each has `max_model_len`."""
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    """The requests that can run at once, which recurrent states may limit."""
    min_shards: int | None = None
    """The fewest GPUs that it runs on, and so the fewest that a group can shrink to."""
    min_shards_for_full_context: int | None = None
    min_shards_of_80g: int | None = None
    """`min_shards` for --gpu-memory 80G, if no size was given."""
    warnings: list[str] = field(default_factory=list)
