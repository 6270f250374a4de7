"""Real models, engine and mirror: a flipped bit changes no output, and sound memory raises no alarm."""

import pytest

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.mirror.state_files import _FIRST_BYTE
from phalanx.shard.worker import cache_scan
from phalanx.shard.worker.cache_scan import CacheScan, DamagedCacheError
from tests.shard.mirror.test_checksums import flip
from tests.shard.models.cases import save_case
from tests.shard.models.gemma4.variants import save_variant
from tests.shard.models.ranks import Ranks

PROMPTS = [list(range(3, 43)), list(range(100, 121))]


class CheckedRanks(Ranks):
    """Each rank checks all of its cache after every step."""

    offset = None
    """A byte of the mirror's first file, in which the next fault flips a bit."""

    def _open_epoch(self):
        super()._open_epoch()
        self.damaged, self.kept_tokens = set(), self.engine.kept_tokens
        self._scans = {runner: CacheScan(pb.Epoch(), mirror, 1e-9) for runner, mirror in self._mirrors.items()}
        if self.offset is not None:
            flip(self._memory.files[0].fileno(), self.offset)

    def _run(self, step, runner, group):
        response = super()._run(step, runner, group)
        try:
            self._scans[runner].on_step(step.block_tables, runner._inputs.tables)
        except DamagedCacheError:
            self.damaged.add(("rank", runner.slice.rank))
        self.damaged |= {("block", page) for page in response.damaged_pages}
        self.damaged |= {("state", page) for page in response.damaged_state_pages}
        return response


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "size", "kind"),
    [
        ("granite", 1, "block"),
        ("qwen3_next", 3, "state"),
        pytest.param("gemma4", 3, "block", marks=pytest.mark.large),
        pytest.param("glm_moe_dsa", 3, "block", marks=pytest.mark.large),
    ],
)
def test_a_damaged_page_changes_no_output_and_a_damaged_cache_is_found(tmp_path, monkeypatch, case, size, kind):
    for name, value in {"_BUSY_WAIT_S": 1e-9, "_BUSY_SHARE": 1e9, "_MOST_CREDIT_S": 60}.items():
        monkeypatch.setattr(cache_scan, name, value)
    save_variant(tmp_path, "experts") if case == "gemma4" else save_case(tmp_path, case)
    # With two tokens to choose from, some draft tokens are right and some wrong.
    sampling = {"logit_bias": {70: 100, 71: 100}}
    with CheckedRanks(tmp_path, size) as ranks:
        expected = [output for _, output in ranks.generate(PROMPTS, 30, fail_at=[3, 9], **sampling)]
        assert ranks.kept_tokens and not ranks.damaged
    with CheckedRanks(tmp_path, size) as ranks:
        ranks.offset = _FIRST_BYTE if kind == "state" else 0
        assert [output for _, output in ranks.generate(PROMPTS, 30, fail_at=[9], **sampling)] == expected
        assert ranks.damaged == {(kind, 0)}
        ranks._runners[-1].cache.tensors[0].neg_()
        ranks.generate([[5, 6]], 2)
        assert ranks.damaged == {(kind, 0), ("rank", size - 1)}
