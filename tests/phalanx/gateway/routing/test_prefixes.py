import random
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

from phalanx.gateway.routing.prefixes import FORKS_TO_BE_COMMON, PrefixTree
from phalanx.scheduler.request import Limits, new_request
from phalanx.scheduler.sampling import Sampling

WINDOW = 100


def words(count, seed):
    return random.Random(seed).choices(range(1000), k=count)


def request(prompt, tenant="", salt=""):
    return new_request("", prompt, Sampling(cache_salt=salt), Limits(1 << 16, 1000, frozenset()), tenant=tenant)


def route(tree, *args, **settings):
    return tree.add(request(*args, **settings), "model", WINDOW)


def taught(*prefixes, seed=0):
    tree = PrefixTree()
    for prefix in prefixes:
        for index in range(FORKS_TO_BE_COMMON + 1):
            route(tree, prefix + words(40, f"{seed} {len(prefix)} {index}"))
    return tree


def test_gateways_that_saw_different_chats_agree_on_each_turn_of_another():
    system, chat = words(1000, "system"), words(400, "chat")
    keys = {route(taught(system, seed=turn), system + chat[: 30 * turn]).key for turn in range(1, 6)}
    assert len(keys) == 1
    assert route(taught(system), system + words(30, "other")).key not in keys


def test_the_longest_common_prefix_counts():
    system = words(200, "system")
    examples = system + words(300, "examples")
    for tree, count in (taught(system), 1), (taught(system, examples), 2):
        assert len({route(tree, examples + words(30, seed)).key for seed in "ab"}) == count


def test_a_rare_prefix_stays_on_one_replica():
    tree, document, keys = PrefixTree(), words(500, "document"), set()
    for question in range(2 * FORKS_TO_BE_COMMON):
        keys.add(route(tree, document + words(30, question)).key)
        for _ in range(WINDOW):
            route(tree, [1])
    assert len(keys) == 1


def test_the_next_turn_follows_the_last():
    system, chat = words(100, "system"), words(200, "chat")
    tree = taught(system)
    route(tree, system + chat[:50]).went_to("a")
    (second := route(tree, system + chat[:100])).went_to("b")
    assert route(tree, system + chat).address == "b"
    assert route(tree, system + words(50, "other")).address == ""
    assert route(tree, system + chat[:100]).key == second.key


def test_tenants_salts_models_and_images_share_nothing():
    tree, prompt = PrefixTree(), words(100, 0)
    (first := route(tree, prompt)).went_to("a")
    pictured = [replace(request(prompt), images=((3, SimpleNamespace(digest=digest)),)) for digest in (b"x", b"y")]
    for other in request(prompt, tenant="t"), request(prompt, salt="s"), *pictured:
        found = tree.add(other, "model", WINDOW)
        assert found.key != first.key and not found.address
        found.went_to("b")
    assert not tree.add(request(prompt), "other model", WINDOW).address
    assert route(tree, prompt).address == "a"


def test_memory_is_bounded_and_keeps_what_is_in_use():
    tree, system = PrefixTree(limit_bytes=100_000), words(100, "system")
    requests = [request(system + words(100, seed)) for seed in range(600)]
    tracemalloc.start()
    try:
        for each in requests:
            tree.add(each, "model", WINDOW).went_to("a")
        assert tracemalloc.get_traced_memory()[0] < 120_000
    finally:
        tracemalloc.stop()
    assert tree.add(requests[-1], "model", WINDOW).address == "a"
    forgotten = tree.add(requests[10], "model", WINDOW)
    assert not forgotten.address and forgotten.key == route(taught(system), requests[10].prompt).key
