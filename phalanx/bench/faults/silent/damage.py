"""How the substitute worker damages itself without a sound. It imports torch, so `faulty_worker` imports it late."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from phalanx.bench.held_memory import WEIGHTS, open_files
from phalanx.shard.mirror.files import Transfer
from phalanx.shard.models.blocks import Sublayer
from phalanx.shard.models.context import StepContext
from phalanx.shard.runner.canary import Canary
from phalanx.shard.runner.runner import Runner

_SLOWDOWN = 6
_WRONG_BY = 1 + 2**-7
"""The least that changes a bfloat16."""


def _flip(fd: int, offset: int) -> None:
    os.pwrite(fd, bytes([os.pread(fd, 1, offset)[0] ^ 0x40]), offset)


def flip_weights() -> None:
    """The worker's mapping is read-only, so this writes through the chunk's descriptor."""
    path = next(path for path, name in open_files(os.getpid()) if name == WEIGHTS)
    _flip(int(path.name), 1)


def flip_cache(runner: Runner, block: int) -> None:
    assert runner.cache
    memory = runner.cache.tensors[0][block]
    with torch.inference_mode():
        memory[(0,) * (memory.dim() - 1)][:1].view(torch.uint8)[-1] ^= 0x01


def flip_mirror(transfers: Sequence[Transfer]) -> None:
    """Damages the file itself, at the start of what a restore is about to read."""
    first = transfers[0]
    _flip(first.fd, first.offset + 1)


def compute_wrongly(runner: Runner) -> None:
    """Every sublayer's output is slightly too large, for as long as this worker lives."""
    forward = Sublayer.forward

    def wrong(self: Sublayer, x: Tensor | None, residual: Tensor, context: StepContext) -> Tensor:
        context.ops.scale(output := forward(self, x, residual, context), _WRONG_BY)
        return output

    Sublayer.forward = wrong  # type: ignore[method-assign]
    # What was recorded earlier would still compute correctly.
    runner.ops.replay = lambda key, forward: forward()  # type: ignore[method-assign]


def slow_down(runner: Runner) -> None:
    """The model takes `_SLOWDOWN` times as long, in steps and in canaries, for as long as this worker lives."""
    depth = 0

    def slowed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            nonlocal depth
            depth, started = depth + 1, time.perf_counter()
            try:
                return function(*arguments, **keywords)
            finally:
                # A step's forward pass includes its logits, which must not be slowed twice.
                if not (depth := depth - 1):
                    time.sleep((_SLOWDOWN - 1) * (time.perf_counter() - started))

        return call

    # Or the later steps of a run would bypass `_forward`.
    runner.ops.recording_of = lambda output: None  # type: ignore[method-assign]
    for owner, name in (runner, "_forward"), (Canary, "_forward"), (runner.decoder, "logits"):
        setattr(owner, name, slowed(getattr(owner, name)))
