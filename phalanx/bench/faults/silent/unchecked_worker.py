"""A worker that writes KV rows to the mirror without checksums, as the baseline for their cost. It cannot recover.

No flag does this, because a real server must never restore a page that it has not checked.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING
from unittest import mock

from phalanx.shard.reporter import Reporter
from phalanx.shard.worker import worker

if TYPE_CHECKING:
    from phalanx.shard.worker.rank import Rank


def _new_rank(reporter: Reporter) -> "Rank":
    from phalanx.shard.mirror.files import Transfer
    from phalanx.shard.mirror.host_copier import HostCopier
    from phalanx.shard.mirror.row_buffer import RowBuffer
    from phalanx.shard.worker.rank import Rank

    def unsealed(self: HostCopier, rows: RowBuffer, slots: Sequence[int], places: Sequence[int]) -> list[Transfer]:
        rows.reach(len(places))
        return self._files.transfers(rows, places)

    mock.patch.object(HostCopier, "_seal", unsealed).start()
    return Rank(reporter)


if __name__ == "__main__":
    worker.main(_new_rank)
