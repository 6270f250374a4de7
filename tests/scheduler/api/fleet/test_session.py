"""A replica's end of a link, with a gateway that misbehaves; and the tenants and errors that cross a link."""

import asyncio

import pytest

from phalanx import errors
from phalanx.net.api_keys import ApiKeys
from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.api.fleet import session
from phalanx.scheduler.api.fleet.failures import read_failure, write_failure
from phalanx.scheduler.api.fleet.tenancy import find_tenancy


class Gateway:
    """Says hello, and then neither reads nor writes."""

    def __init__(self, key="key"):
        self._key = key
        self._messages = asyncio.Queue()
        self._messages.put_nowait(pb.LinkRequest(hello=pb.Hello(oldest_protocol=1, newest_protocol=1)))
        self.read = self._messages.get

    def invocation_metadata(self):
        return [("authorization", f"Bearer {self._key}")]

    async def write(self, message):
        await asyncio.Event().wait()


def run(change):
    async def main():
        own = session.GatewaySession(None, keys := ApiKeys(["name:", "key"]), pb.Status, Gateway())
        running = asyncio.create_task(own.run())
        await asyncio.sleep(0.01)
        change(own, keys)
        await running

    asyncio.run(main())


def test_a_silent_gateway_is_given_up(monkeypatch):
    with pytest.raises(errors.DeadlineError, match="sent nothing"):
        run(lambda *_: monkeypatch.setattr(session, "PATIENCE_S", 0.01))


def test_unread_tokens_are_bounded(monkeypatch):
    monkeypatch.setattr(session, "MOST_UNSENT_BYTES", 1000)
    monkeypatch.setattr(session, "PATIENCE_S", 1e6)

    def add_tokens(own, _):
        own._outbox.add_tokens(1, [1])
        asyncio.get_running_loop().call_later(0.001, add_tokens, own, None)

    with pytest.raises(errors.OverloadedError, match="does not read"):
        run(add_tokens)


def test_a_link_ends_with_its_key():
    with pytest.raises(errors.UnauthenticatedError):
        run(lambda _, keys: keys.replace(["another"]))


def test_notices_reach_the_other_gateways_of_one_tenant():
    async def main():
        keys, sessions = ApiKeys(["ann:", "a", "aa", "bob:", "b"]), []
        gateways = [Gateway(key) for key in ("a", "aa", "b")]
        sessions += (session.GatewaySession(None, keys, pb.Status, gateway, sessions) for gateway in gateways)
        for each in sessions:
            await each._greet()
        for _ in range(300):
            sessions[0]._on_message(pb.LinkRequest(notices=[b"news", bytes(5000)]))
        return [list(each._outbox.message.notices) for each in sessions]

    assert asyncio.run(main()) == [[], [b"news"] * 256, []]


def test_many_links_of_one_tenant_cannot_fill_the_memory(monkeypatch):
    monkeypatch.setattr(session, "MOST_ARRIVING_BYTES", 1 << 20)
    part = pb.LinkRequest(part=bytes(400_000), part_kind=pb.PART_KIND_MORE)
    whole = pb.LinkRequest(submits=[pb.Submit(completions=[{"number": 7}], prompt=part.part).SerializeToString()])

    async def main():
        keys, sessions = ApiKeys(["ann:", "a", "bob:", "b"]), []
        sessions += (session.GatewaySession(None, keys, pb.Status, Gateway(key), sessions) for key in "aaab")
        first, second, third, bobs = sessions
        for each in first, second, bobs:
            each._on_message(part)
        third._on_message(whole)
        assert [(each.number, each.kind) for each in third._outbox.message.failures] == [
            (7, pb.FAILURE_KIND_OVERLOADED)
        ]
        with pytest.raises(errors.OverloadedError):
            third._on_message(part)

    asyncio.run(main())


def test_a_key_multiplies_its_share_of_the_queue_only_if_it_is_a_gateways():
    several, one = ApiKeys(["ann:", "a", "bob:", "b", "gateway:", "g"]), ApiKeys(["ann:", "a"])
    assert find_tenancy(several, "ann", "anything", several.proof_of("bob")) == ("bob", "")
    cases = (several, "ann"), (several, "gateway"), (one, "ann"), (ApiKeys(), "")
    tenants = [find_tenancy(keys, link, "bob", b"").tenant for keys, link in cases]
    assert tenants == ["ann", "gateway/bob", "ann/bob", "/bob"]


def test_a_tenant_whose_key_the_replica_lacks_cannot_be_named_without_it():
    keys, proof = ApiKeys(["ann:", "a"]), ApiKeys(["bob:", "b"]).proof_of("bob")
    assert find_tenancy(keys, "ann", "bob", proof).salt("") != find_tenancy(keys, "ann", "bob", b"").salt("")


@pytest.mark.parametrize("name", ["InvalidRequest", "Unavailable", "Overloaded", "Quarantined", "NotFinite"])
def test_an_error_keeps_its_class(name):
    error = read_failure(write_failure(1, (kind := getattr(errors, f"{name}Error"))("Half a pair: \ud800.")))
    assert (type(error), str(error)) == (kind, "Half a pair: ?.")


def test_a_bug_tells_the_caller_nothing_and_is_not_retried():
    error = read_failure(write_failure(1, KeyError("a prompt")))
    assert not isinstance(error, errors.PhalanxError)
    assert "a prompt" not in str(error)
