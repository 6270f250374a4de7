"""Who can read and write what gateways tell each other."""

import asyncio
import time

import pytest

from phalanx.bench.deployment import reserve_port
from phalanx.gateway.remote.notices import FRESH_S, NoticeSeal
from phalanx.gateway.routing.events import Notify
from phalanx.gateway.routing.suspects import Suspicion
from phalanx.net.api_keys import ApiKeys
from phalanx.protos import fleet_pb2 as pb
from tests.phalanx.gateway.remote.rig import linked

KEYS = ("ann:", "ann-key", "bob:", "bob-key")
FINGERPRINT = b"a request of Bob"
BAN = Suspicion(FINGERPRINT).notice(is_banned=True)


@pytest.mark.parametrize(
    ("keys", "replica_key", "is_heard"),
    [
        ((*KEYS[2:], *KEYS[:2]), None, True),
        (KEYS[:2], None, False),
        ((), "ann-key", False),
        ((), None, False),
    ],
)
def test_a_ban_is_heard_only_from_a_gateway_with_all_the_keys(keys, replica_key, is_heard):
    address = f"127.0.0.1:{reserve_port()}"

    async def run():
        async with (
            linked(address, keys=KEYS) as own,
            linked(address, keys=keys, replica_api_key=replica_key) as other,
        ):
            other.fleet._perform([Notify(address, BAN)])
            (sealed,) = other.fleet._replicas[address].link.uploads.take().notices
            assert FINGERPRINT.hex().encode() not in sealed
            own.fleet._on_message(address, pb.LinkResponse(notices=[b"\xff", b"", BAN, sealed]))
            return own.fleet._dispatcher._suspects.is_banned(FINGERPRINT)

    assert asyncio.run(run()) == is_heard


def test_a_notice_is_good_neither_later_nor_after_a_key_is_revoked(monkeypatch):
    seal, now = NoticeSeal(keys := ApiKeys(KEYS), None), time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    assert seal.open(sealed := seal.seal(BAN)) == BAN
    keys.replace(KEYS[2:])
    assert seal.open(sealed) is None
    keys.replace(KEYS)
    now += FRESH_S + 1
    assert seal.open(sealed) is None
