"""Which version of which model a call gets, on a fleet that is made up."""

import asyncio
import functools
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from phalanx.errors import InvalidRequestError, NotFoundError, OverloadedError, UnavailableError
from phalanx.gateway.config import GatewayConfig
from phalanx.gateway.versions import Versions


@dataclass(eq=False)
class Version:
    names: tuple[str, ...]
    weights_id: str
    ready_replicas: int = 1
    replicas: int = 1
    sleeping_replicas: int = 0
    keepers: int = 0
    adapters: dict = field(default_factory=dict)
    calls: Counter = field(default_factory=Counter)


def in_a_loop(test):
    return functools.wraps(test)(lambda: asyncio.run(test()))


def versions_of(*listed, **flags):
    listed = list(listed)
    fleet = SimpleNamespace(versions=listed, forget=listed.remove, is_loading=False, listed=[], now=0)
    return Versions(fleet, GatewayConfig.of(**flags), lambda: fleet.now), fleet


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


@in_a_loop
async def test_a_call_gets_the_model_and_the_weights_that_it_names():
    old, new, other = Version(("a", "alias"), "1"), Version(("a",), "2"), Version(("b",), "3")
    versions, fleet = versions_of(other, old, new)
    assert sorted(versions.names()) == ["a", "alias", "b"]
    asked = [("alias", None), ("b", ""), ("a", "1"), ("a", "2"), (None, "3")]
    assert [versions.choose_if_ready(*each) for each in asked] == [old, other, old, new, other]
    with pytest.raises(NotFoundError, match="'c' does not exist"):
        versions.choose("c", None)
    with pytest.raises(NotFoundError, match="needs the weights 3, and this server has 1, 2"):
        versions.choose("a", "3")
    with pytest.raises(InvalidRequestError, match="names no model"):
        versions.choose(None, None)
    assert versions_of(other, old, one_model=True)[0].choose(None, None) is old
    fleet.is_loading = True
    with pytest.raises(UnavailableError, match="loading"):
        versions.choose("c", None)


@in_a_loop
async def test_versions_of_a_name_share_its_calls_as_they_share_the_ready_replicas():
    old, new, down = Version(("a",), "1", 3), Version(("a",), "2", 1), Version(("a",), "3", 0)
    versions, _ = versions_of(old, new, down)
    chosen = [versions.choose_if_ready(None, None) for _ in range(40)]
    assert [chosen.count(version) for version in (old, new, down)] == [30, 10, 0]


@in_a_loop
async def test_calls_wait_for_a_replica_even_one_with_new_weights_and_only_so_many():
    versions, fleet = versions_of(old := Version(("a",), "1", 0), Version(("b",), "2"), max_queued_requests=2)
    free, pinned = (asyncio.create_task(versions.choose_when_ready("a", weights)) for weights in (None, "1"))
    await settle()
    with pytest.raises(OverloadedError):
        await versions.choose_when_ready("a", None)
    old.replicas = 0
    fleet.versions.append(new := Version(("a",), "3"))
    versions.update()
    assert await free is new
    with pytest.raises(NotFoundError, match="needs the weights 1"):
        await pinned
    assert old not in fleet.versions
    assert not versions.waiting


@in_a_loop
async def test_a_wait_ends_with_the_recovery_timeout_or_the_drain():
    versions, fleet = versions_of(Version(("a",), "1", 0))
    versions.update()
    waiting = asyncio.create_task(versions.choose_when_ready("a", None))
    await settle()
    fleet.now = 301
    versions.update()
    with pytest.raises(UnavailableError, match="ready for 300 s"):
        await waiting

    versions, _ = versions_of(Version(("a",), "1", 0))
    waiting = asyncio.create_task(versions.choose_when_ready("a", None))
    await settle()
    versions.refuse("Stopping.")
    versions.update()
    await settle()
    assert not waiting.done()
    versions.fail_waiting()
    for call in (waiting, versions.choose_when_ready("a", None)):
        with pytest.raises(UnavailableError, match="Stopping"):
            await call


@in_a_loop
async def test_a_version_that_has_left_is_forgotten_once_its_last_call_has_ended():
    versions, fleet = versions_of(gone := Version(("a",), "1"), kept := Version(("b",), "2"))

    async def call():
        versions.choose("a", None)
        await asyncio.Future()

    task = asyncio.create_task(call())
    await settle()
    gone.replicas = gone.ready_replicas = 0
    versions.update()
    assert versions.names() == ["a", "b"]
    fleet.now = 301
    versions.update()
    assert (versions.names(), fleet.versions) == (["b"], [gone, kept])
    task.cancel()
    await settle()
    versions.update()
    assert fleet.versions == [kept]
