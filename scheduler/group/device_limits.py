"""The flags whose defaults depend on the device."""

from typing import NamedTuple

from phalanx.protos import MAX_GUESSING_STEP
from phalanx.scheduler.config import Config


class DeviceLimits(NamedTuple):
    max_step_tokens: int
    max_seqs: int
    abort_timeout_s: float
    spare_tokens: int = 0
    """Draft tokens may fill a step up to this size, where reading the weights still sets its time. 0 means none."""
    pieces_each: int = 1
    """The most pieces of images that a rank encodes in a step. A tile takes a CPU a second or two."""
    lanes: int = 0
    lane_tokens: int = 0
    """The sequences that a drafter has room for, and the tokens of each. With no lanes, the ranks load no drafter."""
    has_drafter: bool = False
    """Whether steps may use one, which is known once the ranks have loaded."""


_CPU = DeviceLimits(512, 256, 2)
# Keyed by a GPU's least memory in GiB. A step's activations and logits take memory from the KV cache, so a small GPU
# gets small steps. An abort waits for two steps' kernels and for NCCL's threads: seconds, with a large model.
_GPUS = {70: DeviceLimits(8192, 512, 10), 30: DeviceLimits(4096, 256, 10), 0: DeviceLimits(2048, 128, 10)}
_SPARE_TOKENS = {"avx512-bf16": 16, "avx512": 8, "avx2": 6, "neon": 6}


def choose_limits(config: Config, gpu_bytes: int | None = None) -> DeviceLimits:
    """`gpu_bytes` is the memory of the group's smallest GPU, or None on CPU."""
    usual = _CPU if gpu_bytes is None else next(found for gib, found in _GPUS.items() if gpu_bytes >= gib << 30)
    return _given(config, usual)


def highest_limits(config: Config) -> DeviceLimits:
    """The highest limits of any device, for code that does not know the device."""
    return _given(config, DeviceLimits(*map(max, _CPU, *_GPUS.values())))


def spare_tokens(config: Config, on_gpu: bool, instruction_set: str, dtype: str) -> int:
    """`instruction_set` is empty without the native CPU kernels."""
    is_wanted = config.batch.asks_for_speculation
    if not is_wanted and (config.batch.speculation is False or not (instruction_set or config.device.deterministic)):
        return 0
    if instruction_set == "avx512-bf16" and dtype != "bfloat16":
        instruction_set = "avx512"
    return MAX_GUESSING_STEP if on_gpu else _SPARE_TOKENS.get(instruction_set, 4 if is_wanted else 0)


def _given(config: Config, usual: DeviceLimits) -> DeviceLimits:
    return DeviceLimits(
        config.batch.max_num_batched_tokens or usual.max_step_tokens,
        config.batch.max_num_seqs or usual.max_seqs,
        config.recovery.abort_timeout_s or usual.abort_timeout_s,
    )
