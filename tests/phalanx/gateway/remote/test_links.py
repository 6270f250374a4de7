"""Requests through a link, against the same requests sent straight to the replica."""

import asyncio
import contextlib
import json
import threading
from unittest import mock

import grpc
import pytest

from phalanx.client import Client
from phalanx.errors import InvalidRequestError, OverloadedError
from phalanx.gateway.remote.replica_streams import stretches
from phalanx.gateway.routing.events import Assign, MoveCause, ReplicaState, StreamMoved, StreamResumed, Withdraw
from phalanx.protos import fleet_pb2 as pb
from phalanx.protos import fleet_pb2_grpc
from tests.phalanx.gateway.remote.rig import Wire, essence, linked, until
from tests.scheduler.api.http.scripted import save_scripted

pytestmark = pytest.mark.slow

KEYS = ("ann:", "ann-key", "bob:", "bob-key")
ANN = (("authorization", "Bearer ann-key"),)
CHAT = [{"role": "user", "content": "Add them."}]
NUMBERS = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"], "additionalProperties": False}
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}


def tools(strict):
    return [{"type": "function", "function": {"name": "add", "parameters": NUMBERS, "strict": strict}}]


CASES = {
    "thought and a call": (CHAT, {"tools": tools(False)}),
    "a strict call": (CHAT, {"tools": tools(True)}),
    "a forced call": (CHAT, {"tools": tools(False), "tool_choice": "required"}),
    "a thought limit": (CHAT, {"thinking_token_budget": 1}),
    "a schema after thought": (CHAT, {"json_schema": json.dumps(NUMBERS)}),
    "a schema or a call": (CHAT, {"json_schema": json.dumps(NUMBERS), "tools": tools(False)}),
    "a regex, n times": ("Hi", {"regex": "[a-f]{3,5}", "n": 3}),
    "sieves": ("Hi", {"bad_words": ["ab", "c"], "allowed_token_ids": [64, 65, 66, 67]}),
    "min_tokens": ("Hi", {"min_tokens": 9, "logit_bias": {256: 100}}),
    "penalties": ("Hi", {"frequency_penalty": 1.5, "repetition_penalty": 1.7, "allowed_token_ids": range(9)}),
    "scores": ("Score all of this. " * 120, {"logprobs": 2, "prompt_logprobs": 1, "n": 2, "max_tokens": 3}),
    "a stop string": ("Hi", {"stop": ["bbb"], "allowed_token_ids": [64, 65]}),
    "a cut prompt": (
        "Hello there",
        {"truncate_prompt_tokens": 3, "top_p": 0.7, "seed": 2**63 - 1, "n": 2, "max_tokens": 4},
    ),
}


@pytest.fixture(scope="module")
def replica(shards, tmp_path_factory):
    save_scripted(folder := tmp_path_factory.mktemp("scripted"))
    limits = "--max-num-seqs", 4, "--max-queued-requests", 4
    with shards.serving(folder, 1, *limits, "--enable-log-requests", "--api-key", *KEYS) as server:
        yield server


def ended(replica, request_id):
    return replica.logged(event="A request ended", request_id=request_id)


def test_tokens_go_to_a_listener_together_unless_they_have_details():
    assert list(stretches([1, 1, 1, 2, 2, 2, 2, 1], {4})) == [(0, 3), (3, 4), (4, 5), (5, 7), (7, 8)]


def test_a_move_after_any_token_changes_nothing(replica):
    address, moves, found = replica.address("grpc"), [], {}

    async def run():
        async with linked(address, keys=KEYS) as rig:

            def move_after_each(numbers, alone):
                for place, number in enumerate(numbers):
                    is_heard = number in rig.fleet._replicas[address].streams._completions
                    yield place, place + 1
                    for flight in list(rig.fleet._prompts) if is_heard else ():
                        moves.append(flight)
                        rig.fleet._perform([Withdraw(flight, address), Assign(flight, address)])

            await rig.ready()
            for name, (prompt, options) in CASES.items():
                options = {"seed": 5, "max_tokens": 16, **options}
                expected = essence(client.generate(prompt, **options))
                assert essence(await rig.generate(prompt, **options)) == expected, name
                moves.clear()
                with mock.patch("phalanx.gateway.remote.replica_streams.stretches", move_after_each):
                    moved = await rig.generate(prompt, cache_salt=name, **options)
                assert essence(moved) == expected, name
                assert len(moves) == sum(len(each["token_ids"]) for each in expected) - 1 > 2, name
                # Each later start finds the prompt in the cache.
                assert moved.usage.cached_tokens == 0
                found[name] = expected[0]

    with replica.client() as client:
        asyncio.run(run())
    assert '{"a":7' in found["a strict call"]["text"]
    assert found["thought and a call"]["reasoning"] != found["a thought limit"]["reasoning"]
    assert (len(found["min_tokens"]["token_ids"]), found["a stop string"]["stop_string"]) == (10, "bbb")
    assert len(found["scores"]["prompt_logprobs"]) > 2048


def test_a_stop_string_or_a_cancel_ends_the_request_on_the_replica(replica):
    async def run():
        async with linked(replica.address("grpc"), keys=KEYS) as rig:
            await rig.ready()
            await rig.generate("Hi", request_id="stopped", stop=["a"], allowed_token_ids=[64], **ENDLESS)
            async with rig.stream("Hi", request_id="left", **ENDLESS) as stream:
                await anext(stream)
            return [await asyncio.to_thread(ended, replica, name) for name in ("stopped", "left")]

    stopped, left = asyncio.run(run())
    assert (stopped["outcome"], stopped["finish_reasons"], left["outcome"]) == ("ok", ["stop"], "cancelled")


def test_a_refusal_comes_before_the_stream_and_is_the_replicas_own(replica):
    async def refusal(rig, kind, streams=1, **options):
        async with contextlib.AsyncExitStack() as stack:
            with pytest.raises(kind) as raised:
                for _ in range(streams):
                    await stack.enter_async_context(rig.stream("Hi", **options))
        return raised.value

    async def run():
        async with linked(replica.address("grpc"), keys=KEYS) as rig:
            await rig.ready()
            invalid = [await refusal(rig, InvalidRequestError, **options) for options in wrong]
            return invalid, await refusal(rig, OverloadedError, streams=9, **ENDLESS)

    wrong = {"regex": "("}, {"n": 9}
    invalid, full = asyncio.run(run())
    for options, error, field in zip(wrong, invalid, ("constraint", "n"), strict=True):
        with replica.client() as client, pytest.raises(InvalidRequestError) as own:
            client.generate("Hi", **options)
        assert (str(error), error.field) == (str(own.value), field)
    assert "--max-queued-requests" in str(full)


@pytest.mark.parametrize(("fault", "timeout_s"), [("cut", 60), ("frozen", 2)])
def test_a_stream_outlives_its_link_and_the_link_comes_back(replica, fault, timeout_s):
    async def run():
        target = replica.address("grpc")
        async with Wire(target) as a, Wire(target) as b, linked(keys=KEYS, replica_timeout_s=timeout_s) as rig:
            wires = {a.address: a, b.address: b}
            rig.fleet.set_replicas(dict.fromkeys(wires, "127.0.0.1"))
            await rig.ready(2)
            async with rig.stream("Hi", seed=1, **ENDLESS) as stream:
                token_ids = (await anext(stream)).token_ids
                await until(lambda: not rig.fleet.snapshot().waiting)
                wire = next(wires[each.address] for each in rig.fleet.snapshot().replicas if each.streams)
                wire.cut() if fault == "cut" else wire.flows.clear()
                await until(lambda: any(isinstance(note, StreamResumed) for note in rig.notes))
                for _ in range(3):
                    token_ids += (await anext(stream)).token_ids
            wire.cut()
            await rig.ready(2)
            return token_ids, {note.cause for note in rig.notes if isinstance(note, StreamMoved)}

    token_ids, causes = asyncio.run(run())
    with replica.client() as client:
        assert token_ids == client.generate("Hi", seed=1, ignore_eos=True, max_tokens=len(token_ids)).token_ids
    assert causes == {MoveCause.LOST}


def test_a_large_request_goes_once_for_all_its_completions(replica):
    schema = json.dumps({"enum": [1], "description": "x" * 900_000})

    async def run():
        async with Wire(replica.address("grpc")) as wire, linked(wire.address, keys=KEYS) as rig:
            await rig.ready()
            response = await rig.generate("Hi", json_schema=schema, n=4, max_tokens=4)
            return [each["text"].strip() for each in essence(response)], wire.bytes_up

    texts, sent = asyncio.run(run())
    assert texts == ["1"] * 4
    assert 900_000 < sent < 1_000_000


def test_tenants_share_a_cache_only_with_themselves(replica):
    prompt = "What one tenant asked, and no other may learn by timing."

    async def cached(rig, tenant):
        return (await rig.generate(prompt, tenant=tenant, max_tokens=1)).usage.cached_tokens > 0

    async def run():
        address = replica.address("grpc")
        async with linked(address, keys=KEYS) as same, linked(address, replica_api_key="ann-key") as anns:
            await asyncio.gather(same.ready(), anns.ready())
            # With only her own key, Ann cannot be Bob by naming him.
            calls = (same, "bob"), (same, "ann"), (anns, "bob"), (anns, "bob"), (anns, "cy")
            return [await cached(rig, tenant) for rig, tenant in calls]

    with Client(replica.address("grpc"), api_key="bob-key") as bob:
        bob.generate(prompt, max_tokens=1)
    assert asyncio.run(run()) == [True, False, False, True, False]


def test_a_wrong_key_or_protocol_is_explained(replica):
    async def run():
        async with linked(replica.address("grpc"), replica_api_key="wrong") as rig:
            await until(lambda: "--replica-api-key" in rig.fleet.snapshot().replicas[0].reason)
            assert rig.fleet.snapshot().replicas[0].state is ReplicaState.DOWN

    asyncio.run(run())
    with pytest.raises(grpc.RpcError, match="upgrade the older one"):
        answers(replica, pb.LinkRequest(hello=pb.Hello(oldest_protocol=99, newest_protocol=99)))


def answers(replica, first):
    """What a replica says to one message, up to its first failure or token."""
    with grpc.insecure_channel(replica.address("grpc")) as channel:
        is_done = threading.Event()

        def messages():
            yield first
            is_done.wait()

        try:
            for response in fleet_pb2_grpc.FleetServiceStub(channel).Link(messages(), metadata=ANN, timeout=120):
                if response.failures or response.numbers:
                    return response
        finally:
            is_done.set()
    return None


def test_a_replica_checks_what_a_gateway_sends(replica):
    with replica.client() as client:
        weights_id = client.generate("Hi", max_tokens=1).weights_id
    good = {"completions": [{"number": 1}], "weights_id": weights_id, "prompt": bytes(8), "max_len": 9}

    def answer(**changes):
        hello, submit = pb.Hello(oldest_protocol=1, newest_protocol=1), pb.Submit(**good | changes)
        return answers(replica, pb.LinkRequest(hello=hello, submits=[submit.SerializeToString()]))

    assert answer().numbers
    for changes in (
        *({"prompt": prompt} for prompt in (b"", b"abc", b"\xff" * 4)),
        *({"sampling_json": text} for text in ("[", '{"top_k": 9999999999}', '{"seed": "1"}', '{"top_p": 2}')),
        *({"sampling_json": text} for text in ('{"logit_bias": {"999": 1}}', '{"stop_token_ids": [1.5]}')),
        *({"plan_json": text} for text in ("{}", '{"constraint": ["tools", "{}"]}')),
        {"max_len": 2},
        {"tenant": "a/b"},
        {"images": [{"file": b"x"}]},
        {"completions": [{"number": 1}, {"number": 2}]},
        {"completions": [{"number": 1, "resumed": b"\xff" * 4}]},
    ):
        assert answer(**changes).failures[0].kind == pb.FAILURE_KIND_INVALID, changes
    # Another replica may do better.
    for changes in ({"weights_id": "other"}, {"sampling_json": '{"new_option": 1}'}):
        assert answer(**changes).failures[0].kind == pb.FAILURE_KIND_UNAVAILABLE
