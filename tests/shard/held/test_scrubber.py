import pytest

from phalanx.shard.held.scrubber import pass_s


@pytest.mark.parametrize(
    ("interval_s", "cpu_s", "expected"),
    [(20, 0.1, 20), (20, 0.3, 30), (20, 5, 45), (120, 5, 120)],
    ids=["small", "spares the cores", "within a minute at any size", "as long as the operator asks"],
)
def test_the_length_of_a_pass(interval_s, cpu_s, expected):
    assert pass_s(interval_s, cpu_s, 0.01) == pytest.approx(expected)
