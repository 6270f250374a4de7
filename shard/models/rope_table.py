"""RoPE's cosines and sines on the device."""

import numpy as np
import torch
from torch import Tensor

from phalanx.shard.device.staging import Staging
from phalanx.shard.models.rope import Ints, Rope

_VALUES_AT_ONCE = 1 << 18
"""A long context's table has hundreds of MiB, and so would each temporary if it were computed whole."""


class RopeTable:
    """A row for each position. If RoPE depends on a sequence's length, long ones get rows after those, step by step.
    So do the tokens of images, if it has axes for them.

    The table never moves, so captures and graphs stay valid.
    """

    def __init__(
        self, rope: Rope, max_model_len: int, max_step_tokens: int, device: torch.device, held: Tensor | None = None
    ) -> None:
        """`held` is an earlier `cos_sin` of a table that `is_constant`."""
        self._rope, self.max_model_len = rope, max_model_len
        self._fixed = min(max_model_len, rope.switch.length) if rope.switch else max_model_len
        self.varies = self._fixed < max_model_len
        self._axes = rope.column_axes if rope.sections else None
        self.is_constant = not (self.varies or rope.sections)
        rows = self._fixed + (0 if self.is_constant else max_step_tokens)
        self.cos_sin = torch.empty(rows, rope.head_size, device=device) if held is None else held
        # `phalanx plan` wants only the table's size.
        if held is None and not self.cos_sin.is_meta:
            self._fill()

    def _fill(self) -> None:
        step = max(_VALUES_AT_ONCE // self._rope.head_size, 1)
        for start in range(0, self._fixed, step):
            stop = min(start + step, self._fixed)
            rows = self._rope.cos_sin(np.arange(start, stop))
            self.cos_sin[start:stop] = torch.from_numpy(rows)
        self.cos_sin[self._fixed :] = 0

    def place(self, positions: Ints, least_lens: Ints, staging: Staging) -> Ints:
        """Writes the rows that a step's tokens lack, and returns each token's row."""
        lengths = np.maximum(least_lens, positions + 1)
        if not len(long := np.flatnonzero(lengths > self._fixed)):
            return positions
        values = staging.pin(self._rope.cos_sin(positions[long], lengths[long]))
        self.cos_sin[self._fixed : self._fixed + len(long)].copy_(values, non_blocking=True)
        rows = positions.copy()
        rows[long] = self._fixed + np.arange(len(long))
        return rows

    def place_on_axes(self, positions: Ints, axes: Ints, staging: Staging) -> Ints:
        """Likewise for `StepRequest.rope_axes`. Each column is copied from the row of its own axis."""
        tokens, places = axes[:, 0], axes[:, 1:]
        is_within = axes.min(initial=0) >= 0 and (places < self._fixed).all() and (tokens < len(positions)).all()
        if self._axes is None or not is_within or len(axes) > len(positions):
            raise ValueError("A step has a position out of range.")
        rows = positions.copy()
        if len(axes):
            sources = staging.upload(places.astype(np.int64))[:, staging.upload(self._axes)]
            self.cos_sin[self._fixed : self._fixed + len(axes)] = self.cos_sin.gather(0, sources)
            rows[tokens] = self._fixed + np.arange(len(axes))
        if not 0 <= rows.min() <= rows.max() < len(self.cos_sin):
            raise ValueError("A step has a position out of range.")
        return rows
