from phalanx.scheduler.group.restarts import Restarts


def test_shards_that_crash_on_every_request_use_up_the_budget():
    restarts = Restarts(budget=5)
    for _ in range(3):
        for _ in range(7):
            restarts.served(duration_s=0.1, fruitful_steps=1)
            restarts.failed(suspected=True, convicted=True)
        assert not restarts.exhausted
        restarts.served(duration_s=0.1, fruitful_steps=16)
    for _ in range(8):
        restarts.failed(suspected=True, convicted=True)
    assert restarts.exhausted == "8 different requests in a row crashed the shards"
