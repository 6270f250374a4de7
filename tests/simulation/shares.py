"""The long runs of seeded schedules are played in part by CI, and whole under the `large` mark."""

import pytest

some_or_all = pytest.mark.parametrize(
    "share", [pytest.param(0.3, marks=pytest.mark.slow), pytest.param(1, marks=pytest.mark.large)]
)


def too_rare(seen, at_least, share):
    """The events that the schedules did not reach often enough. A part needs half its share, and at least one."""
    scale = 1 if share == 1 else share / 2
    return {name: seen[name] for name, least in at_least.items() if seen[name] < least * scale}
