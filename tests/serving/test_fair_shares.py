"""Two API keys on a real server, one of which fills it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from phalanx.client import Client
from phalanx.errors import OverloadedError

HOG, OTHER = "a" * 32, "b" * 32


def test_a_key_is_served_while_another_holds_every_place_and_the_whole_queue(deployment, tiny):
    server = deployment.serve(tiny, "--api-key", HOG, OTHER, "--max-num-seqs", 2, "--max-queued-requests", 4)
    server.wait_serving()
    endless, short = {"max_tokens": 30_000, "ignore_eos": True}, {"max_tokens": 5, "ignore_eos": True, "seed": 0}
    with (
        ThreadPoolExecutor() as threads,
        server.client() as hog,
        Client(server.address("grpc"), api_key=OTHER, failover_s=0) as other,
    ):
        expected = other.generate([2], **short).token_ids
        for waiting in (0, 2, 4):
            threads.submit(hog.generate, [1], n=2, **endless)
            wanted = {"running": 2, "waiting": waiting}
            server.wait_status(lambda status, wanted=wanted: status["requests"] == wanted, str(wanted))
        with pytest.raises(OverloadedError):
            hog.generate([1], **short)
        assert other.generate([2], **short).token_ids == expected
        assert sum(server.status()["requests"].values()) == 6
