import pytest

from phalanx.bench.faults.setting import Bench, Setting
from phalanx.bench.faults.silent import cost


@pytest.mark.slow
def test_every_check_is_timed(tiny, monkeypatch):
    monkeypatch.setenv("PHALANX_DEVICE", "cpu")
    monkeypatch.setenv("PHALANX_CHECK_INTERVAL", "0.5")
    monkeypatch.setattr(cost, "LOADS", dict(list(cost.LOADS.items())[:1]))
    (row,) = cost.table(Bench(Setting(runs=1), str(tiny), network=None))
    assert all(0 < row[f"{check}_percent"] < row["total_percent"] for check in cost.CHECKS)
