"""What clients that were written for vLLM expect, beyond OpenAI's API."""

import http.client
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.rpc import error_details_pb2, status_pb2

from phalanx.bench.faults.streams import Streams
from phalanx.errors import InvalidRequestError
from tests.commands import serving
from tests.scheduler.api.http.calls import CHAT, CHATS, COMPLETIONS, TEMPLATE, ask, begin, refusal

GREEDY = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny):
    flags = "--chat-template", TEMPLATE, "--api-key", "k", "--health-port", 0, "--health-port-metrics"
    more = "--allowed-origins", '["https://app.example"]', "--scheduling-policy", "priority", "--max-num-seqs", 2
    with serving(tiny, *flags, *more, "--override-generation-config", '{"max_new_tokens": 7, "top_k": 3}') as server:
        yield server


def test_null_fields_echo_and_the_overridden_defaults(server):
    chat, text = (
        ask(server, CHATS, {"messages": CHAT, "ignore_eos": True})[1],
        ask(server, COMPLETIONS, {"prompt": "a"})[1],
    )
    assert (chat["prompt_logprobs"], text["choices"][0]["prompt_logprobs"], chat["choices"][0]["token_ids"]) == (
        None,
    ) * 3
    assert chat["usage"]["completion_tokens"] == 7
    body = {"messages": [*CHAT, {"role": "assistant", "content": "So, "}], "guided_choice": ["yes"]}
    said = [ask(server, CHATS, body | {"echo": echo})[1]["choices"][0]["message"]["content"] for echo in (False, True)]
    assert said == ["yes", "So, yes"]


def test_sagemakers_routes_and_those_of_routers(server):
    def code(address, path, method="GET"):
        (connection := http.client.HTTPConnection(server.address(address))).request(method, path)
        with connection.getresponse() as response:
            return response.status

    assert [code("http", "/ping", method) for method in ("GET", "POST")] == [200, 200]
    assert [code(port, path) for port in ("http", "health") for path in ("/metrics", "/load")] == [401, 401, 200, 200]
    assert code("health", "/status") == 404
    kinds = [ask(server, "/invocations", body)[1]["object"] for body in ({"messages": CHAT}, {"prompt": "a"})]
    assert kinds == ["chat.completion", "text_completion"]
    with Streams(server, [([1], {"max_tokens": 30_000, "ignore_eos": True})]) as streams:
        streams.wait_for_tokens(1)
        assert ask(server, "/load")[1] == {"server_load": 1}


def test_cors_is_for_the_named_origins_only(server):
    def allowed(origin, method, **headers):
        (connection := http.client.HTTPConnection(server.address("http"))).request(
            method, CHATS, None, {"origin": origin, **headers}
        )
        with connection.getresponse() as response:
            return response.status, response.getheader("access-control-allow-origin")

    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    assert allowed("https://app.example", "OPTIONS", **asking) == (200, "https://app.example")
    assert allowed("https://app.example", "POST") == (401, "https://app.example")
    assert allowed("https://other.example", "OPTIONS", **asking) == (400, None)


def test_bad_words_and_allowed_tokens_hold_in_a_batch_with_a_grammar_and_through_a_kill(server):
    with server.client() as client:
        letters = client.tokenize("abc")
        free = client.generate("x", allowed_token_ids=letters, **GREEDY).text
        assert set(free) <= set("abc") and len(free) == 40
        options = {"allowed_token_ids": letters, "bad_words": (words := [free[:2], free[5:8]]), "seed": 1}
        alone = client.generate("x", **options | GREEDY | {"max_tokens": 1500, "temperature": 1})
        assert not any(word in alone.text for word in words) and set(alone.text) == set("abc")
        assert client.generate("x", regex="(ab|ac){9}", bad_words=["ab"]).text == "ac" * 9
        epoch, worker = server.status()["epoch"], server.worker(0)
        with Streams(server, [("x", options | GREEDY | {"max_tokens": 1500, "temperature": 1})] * 2) as streams:
            streams.wait_for_tokens(5)
            os.kill(worker, signal.SIGKILL)
            assert [stream.token_ids for stream in streams.finish()] == [alone.token_ids] * 2
        assert server.status()["epoch"] == epoch + 1
    for fields, said in (
        ({"bad_words": [" "]}, "The length of one of bad_words is 0"),
        ({"allowed_token_ids": [9999]}, "A token id in allowed_token_ids is 9999"),
        ({"allowed_token_ids": letters[:1], "bad_words": ["a"]}, "bad_words leaves no token"),
    ):
        assert refusal(server, COMPLETIONS, {"prompt": "a", **fields}).startswith(f"400 {said}")


def test_a_salt_keeps_prefixes_apart(server):
    def cached(**salt):
        usage = ask(server, COMPLETIONS, {"prompt": [5] * 40, "max_tokens": 1, **salt})[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}]
    assert [cached(**salt) for salt in salts * 2] == [0, 0, 0, 32, 32, 32]


def test_the_lowest_priority_runs_first(server):
    endless, order = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "stream": True}, []
    holders = [begin(server, COMPLETIONS, endless) for _ in range(2)]
    server.wait_status(lambda status: status["requests"]["running"] == 2, "a full batch")

    def run(priority):
        # Each takes longer than the one before it, so that their answers cannot overtake each other.
        length = {"max_tokens": 200 * (priority + 4), "ignore_eos": True}
        ask(server, COMPLETIONS, {"prompt": "a", "priority": priority, **length})
        order.append(priority)

    with ThreadPoolExecutor(3) as pool:
        for count, priority in enumerate((5, 0, -3), 1):
            pool.submit(run, priority)
            server.wait_status(lambda status, count=count: status["requests"]["waiting"] == count, "the queue")
        holders[0].close()
    holders[1].close()
    assert order == [-3, 0, 5]


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        ("a", {"temperature": -1}, "sampling.temperature"),
        ("a", {"stop": [""]}, "sampling.stop"),
        ("a", {"regex": "("}, "sampling.regex"),
        ("a", {"logit_bias": {9999: 1}}, "sampling.logit_bias"),
        ([9999], {}, "token_ids"),
        ("é" * 40_000, {}, "prompt"),
        (CHAT, {"tool_choice": "required"}, "chat.tool_choice"),
        (CHAT, {"tools": [{"name": "a", "parameters": "["}]}, "chat.tools[0].parameters"),
        ([{"role": "", "content": "a"}], {}, "messages[0].role"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_grpc_error_names_its_field(server, prompt, options, field):
    with server.client() as client, pytest.raises(InvalidRequestError) as raised:
        client.generate(prompt, **options)
    trailers = dict(raised.value.__cause__.trailing_metadata())
    status = status_pb2.Status.FromString(trailers["grpc-status-details-bin"])
    info, request = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    assert status.details[0].Unpack(info) and status.details[1].Unpack(request)
    assert (status.code, status.message, info.reason) == (3, str(raised.value), "INVALID_REQUEST")
    assert (request.field_violations[0].field, "x-request-id" in trailers) == (field, True)
