"""Copies between a cache in host memory and the mirror. A step is in the mirror before it is answered."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from phalanx.errors import first_line
from phalanx.host.logs import log
from phalanx.kernels.ops import KVLayers, Ops
from phalanx.protos import BLOCK_SIZE
from phalanx.shard.device.staging import Destination
from phalanx.shard.mirror import files
from phalanx.shard.mirror.files import MirrorFiles


class CopyBuffer:
    """Room on the device for the rows of some whole blocks, and for the slots or blocks that they belong to."""

    def __init__(self, ops: Ops, token_bytes: int, wanted_bytes: int) -> None:
        self.tokens = max(1, wanted_bytes // (token_bytes * BLOCK_SIZE)) * BLOCK_SIZE
        self.rows = torch.empty(self.tokens * token_bytes, dtype=torch.uint8, device=ops.device)
        self.indices = Destination(self.tokens, ops.device)
        self._dtype = ops.dtype
        self._views: dict[tuple[int, int], tuple[Tensor, list[Tensor]]] = {}

    def views(self, runs: Sequence[KVLayers], indices: int, tokens: int) -> tuple[Tensor, list[Tensor]]:
        """The indices, and the rows of each run of heads. Making them costs more than a decode's whole copy."""
        if (found := self._views.get((indices, tokens))) is None:
            shape = (sum(run.kv_heads for run in runs), *runs[0].rows_shape(tokens)[1:])
            rows = self.rows.view(self._dtype)[: torch.Size(shape).numel()].view(shape)
            found = self.indices.tensor[:indices], list(rows.split([run.kv_heads for run in runs]))
            self._views[indices, tokens] = found
        return found


class HostCopier:
    """Its buffers last as long as the runner. `open` and `close` enclose an epoch."""

    piece_bytes = 512 << 10
    """So that rows are still in the processor's cache when they are copied on."""

    def __init__(self, ops: Ops, token_bytes: int) -> None:
        self._ops = ops
        self._token_bytes = token_bytes
        self._piece = CopyBuffer(ops, token_bytes, self.piece_bytes)
        self._files: MirrorFiles
        self._runs: Sequence[KVLayers] = ()
        self._between: Callable[[], None] = lambda: None
        self._mirrored_step = 0
        self._unmirrored: list[int] = []
        self._has_warned = False
        self._bytes = self._piece.rows.numpy().data if ops.device.type == "cpu" else memoryview(b"")

    def open(self, mirror: MirrorFiles, runs: Sequence[KVLayers], between: Callable[[], None]) -> None:
        """`between` is called throughout a restore, and raises to end it."""
        self._files, self._runs, self._between = mirror, runs, between
        self._mirrored_step, self._unmirrored = 0, []

    def close(self) -> None:
        """Returns once it will write no more."""
        self._runs, self._between = (), lambda: None

    def restore(self, blocks: Sequence[int], pages: Sequence[int]) -> None:
        at_once = self._piece.tokens // BLOCK_SIZE
        for start in range(0, len(blocks), at_once):
            self._between()
            places = [page * BLOCK_SIZE + n for page in pages[start : start + at_once] for n in range(BLOCK_SIZE)]
            self._restore_piece(blocks[start : start + at_once], places)

    def save(self, step: int, slots: Sequence[int], places: Sequence[int]) -> None:
        at_once = self._piece.tokens
        try:
            for start in range(0, len(slots), at_once):
                self._save_piece(slots[start : start + at_once], places[start : start + at_once])
        except OSError as error:
            self._give_up(step, first_line(error))
        self._mirrored_step = step

    def progress(self) -> tuple[int, list[int]]:
        # In this order, since another thread may be adding to both.
        mirrored_step, unmirrored = self._mirrored_step, self._unmirrored[:]
        del self._unmirrored[: len(unmirrored)]
        return mirrored_step, unmirrored

    def stragglers(self) -> list[int]:
        return self._files.stragglers()

    def _restore_piece(self, blocks: Sequence[int], places: Sequence[int]) -> None:
        files.read(self._files.transfers(self._bytes, places))
        self._set_indices(blocks)
        self._copy(self._ops.copy_in, self._piece, len(blocks), len(places))

    def _save_piece(self, slots: Sequence[int], places: Sequence[int]) -> None:
        self._set_indices(slots)
        self._copy(self._ops.copy_out, self._piece, len(slots), len(slots))
        files.write(self._files.transfers(self._bytes, places))

    def _set_indices(self, indices: Sequence[int]) -> None:
        assert self._piece.indices.host is not None
        self._piece.indices.host[: len(indices)] = indices

    def _copy(self, op: Callable[[KVLayers, Tensor, Tensor], None], piece: CopyBuffer, count: int, tokens: int) -> None:
        indices, parts = piece.views(self._runs, count, tokens)
        for run, rows in zip(self._runs, parts, strict=True):
            op(run, indices, rows)

    def _give_up(self, step: int, reason: str) -> None:
        self._unmirrored.append(step)
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"A step was not copied to the KV mirror ({reason}); its blocks will be copied again later")
