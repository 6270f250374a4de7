"""The example of reinforcement learning, on a real model."""

import pytest

from benchmarks.weight_updates import run


@pytest.mark.large
@pytest.mark.timeout(1200)
def test_the_reward_rises_and_open_streams_keep_their_bits_through_updates_and_a_kill():
    rewards, updates = run(shards=2, updates=10, kill_in=5)
    assert min(rewards[-3:]) > rewards[0] + 0.2, rewards
    assert [(update.failed, update.changed) for update in updates] == [(0, 0)] * 10
    assert [update.recovered for update in updates] == [number == 5 for number in range(1, 11)]
