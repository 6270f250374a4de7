"""Large, slow and vanishing clients, and streams that meet a fault or a stop."""

import contextlib
import json
import random
import select
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from phalanx.bench.deployment import wait_for
from phalanx.errors import InvalidRequestError
from phalanx.scheduler.api.http.bodies import MAX_BYTES, MAX_DEPTH, Shape
from tests.commands import UP, http_code, readiness
from tests.scheduler.api.http.calls import (
    CHAT,
    CHATS,
    COMPLETIONS,
    TEMPLATE,
    ask,
    begin,
    connect,
    events,
    refusal,
    response_on,
    sdk,
    wait_for_requests,
)

SLOTS, QUEUE = 2, 100
ENDLESS = {"prompt": "a", "messages": CHAT, "max_tokens": None, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(faulty, tiny):
    flags = "--max-num-seqs", SLOTS, "--max-queued-requests", QUEUE, "--send-timeout", 3, "--chat-template", TEMPLATE
    patient = "--drain-timeout", 200, "--heartbeat-timeout", 200, "--step-timeout", 200
    server = faulty.serve(tiny, "--device", "cpu", "--threads", 1, *patient, *flags)
    wait_for(lambda: _answers(server), "the HTTP port")
    assert (http_code(server, "/live"), http_code(server, "/health")) == (200, 503)
    server.wait_serving()
    return server


def _answers(server):
    with contextlib.suppress(OSError):
        return http_code(server, "/status") == 200


@pytest.fixture
def unharmed(server):
    epoch, complaints = server.status()["epoch"], server.complaints()
    yield server
    assert wait_for_requests(server, 0, 0)["epoch"] == epoch
    assert ask(server, COMPLETIONS, {"prompt": "a", "max_tokens": 1})[0] == 200
    assert server.complaints() == complaints


def test_a_shape_is_measured_alike_wherever_the_chunks_end():
    def nested(depth):
        text = "".join(chance.choices('\\"[]{},:1', k=chance.randrange(6)))
        return text if not depth else chance.choice([lambda v: [text, v], lambda v: {text: v}])(nested(depth - 1))

    chance = random.Random(0)
    for depth in [MAX_DEPTH, MAX_DEPTH + 1] * 20:
        data, shape, size = json.dumps(nested(depth)).encode(), Shape(), chance.randint(1, 9)
        with pytest.raises(InvalidRequestError, match="nesting") if depth > MAX_DEPTH else contextlib.nullcontext():
            for start in range(0, len(data), size):
                shape.add(data[start : start + size])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not JSON"),
        (b'{"prompt": "a"', "not JSON"),
        (b'{"prompt": "\xff"}', "not JSON"),
        (b'{"prompt": "\\ud83d"}', "not JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not JSON"),
        (b'{"prompt": "a", "top_p": 1e999}', "top_p is inf"),
        (b"[]", "must be a JSON object"),
        (b"[" * 100_000, "over 64 levels"),
        (b'{"seed": %s}' % (b"9" * 5000), "over 100 digits"),
        (b'{"prompt": [%s1]}' % (b"1," * 1_200_000), "over 1,100,000 values"),
        (b'{"prompt": [%s[]]}' % (b"[]," * 400_000), "over 300,000 arrays"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_a_400(unharmed, body, cause):
    status, _, message = refusal(unharmed, COMPLETIONS, body).partition(" ")
    assert (status, cause in message) == ("400", True), message


def test_a_body_over_the_limit_is_a_413_declared_or_chunked(unharmed):
    with connect(unharmed, MAX_BYTES + 1) as unsent:
        assert response_on(unsent).status == 413
    full = b'{"prompt": "a", "max_tokens": 1, "user": "'.ljust(MAX_BYTES - 2, b"a") + b'"}'
    assert ask(unharmed, COMPLETIONS, full)[0] == 200
    assert refusal(unharmed, COMPLETIONS, iter([full, b" "])) == "413 The body is over 32 MiB."


def test_bodies_being_read_have_a_total_that_spares_small_ones(unharmed):
    almost = b'"'.ljust(MAX_BYTES - 1, b"a")
    with contextlib.ExitStack() as stack:
        senders = []
        for _ in range(9):
            senders.append(stack.enter_context(connect(unharmed, MAX_BYTES)))
            senders[-1].sendall(almost[: 4 << 20])
        for sender in senders[1:]:
            sender.sendall(almost[4 << 20 :])
        (refused,), _, _ = select.select(senders, [], [], 60)
        assert response_on(refused).status == 429
        assert ask(unharmed, "/tokenize", {"prompt": "a"})[0] == 200
    large = {"prompt": "a", "user": "a" * (MAX_BYTES - 100)}
    wait_for(lambda: ask(unharmed, "/tokenize", large)[0] == 200, "room for a large body")


def test_slow_senders_are_dropped(unharmed):
    with connect(unharmed) as silent, connect(unharmed) as in_headers, connect(unharmed, 100) as in_body:
        in_headers.sendall(b"POST /v1/compl")
        in_body.sendall(b"{")
        assert response_on(in_body).status == 408
        assert (silent.recv(1), in_headers.recv(1)) == (b"", b"")


def test_a_client_that_leaves_frees_its_place_queued_or_running_streaming_or_not(unharmed):
    kinds = [(path, ENDLESS | {"stream": stream}) for path in (COMPLETIONS, CHATS) for stream in (False, True)]
    for kind in kinds:
        connection = begin(unharmed, *kind)
        wait_for_requests(unharmed, 1, 0)
        connection.close()
        wait_for_requests(unharmed, 0, 0)
    running = [begin(unharmed, *kinds[0]) for _ in range(SLOTS)]
    wait_for_requests(unharmed, SLOTS, 0)
    queued = [begin(unharmed, *kind) for kind in kinds * (QUEUE // 4)]
    wait_for_requests(unharmed, SLOTS, QUEUE)
    for kind in kinds:
        assert refusal(unharmed, *kind).startswith("429 100 requests are waiting")
    for connection in queued:
        connection.close()
    wait_for_requests(unharmed, SLOTS, 0)
    for connection in running:
        connection.close()


def test_a_client_that_stops_reading_is_cancelled_and_dropped_and_holds_up_nobody(unharmed):
    # The echo is megabytes long, which fills the kernel's buffers.
    body = ENDLESS | {"prompt": "a" * 9000, "echo": True, "logprobs": 20}
    process, data = psutil.Process(unharmed.pid), json.dumps(body | {"stream": True}).encode()
    with connect(unharmed, len(data)) as deaf:
        deaf.sendall(data)

        def is_held():
            return any(c.raddr and c.raddr.port == deaf.getsockname()[1] for c in process.net_connections())

        response = response_on(deaf)
        assert is_held()
        assert ask(unharmed, COMPLETIONS, {"prompt": "a"})[0] == 200
        wait_for_requests(unharmed, 0, 0)
        wait_for(lambda: not is_held(), "the server to drop the connection", 60, every_s=0.2)
        assert response.status == 200


def test_streams_and_health_flow_beside_huge_prompts(unharmed):
    huge = "word " * 1_500_000
    bodies = [(COMPLETIONS, {"prompt": huge}), (CHATS, {"messages": [{"role": "user", "content": huge}]})] * 2
    with (
        contextlib.closing(begin(unharmed, COMPLETIONS, ENDLESS | {"stream": True})) as connection,
        ThreadPoolExecutor(5) as pool,
    ):
        stream = connection.getresponse()
        refusals = [pool.submit(refusal, unharmed, *pair) for pair in [*bodies, (COMPLETIONS, {"prompt": [1] * 10**6})]]
        while not all(future.done() for future in refusals):
            assert stream.read1() and readiness(unharmed) == UP
        assert all(future.result().startswith("400 This model's maximum context length") for future in refusals)


def test_a_stream_survives_a_recovery(faulty, server):
    options = {"model": "", "messages": CHAT, "max_tokens": 40, "seed": 1, "logit_bias": {"256": -100}}
    with sdk(server) as client:
        create, epoch = client.chat.completions.create, server.status()["epoch"]
        expected = create(**options).choices[0].message.content
        faulty.inject("exception", 0, at="decode")
        assert "".join(chunk.choices[0].delta.content for chunk in create(**options, stream=True)) == expected
    assert server.status()["epoch"] == epoch + 1


def test_open_requests_finish_in_a_drain_and_what_a_second_signal_cuts_short_gets_an_error(server):
    """Last, since it stops the server."""
    body = ENDLESS | {"max_tokens": 50, "stream_options": {"include_usage": True}}
    worker = psutil.Process(server.worker(0))
    worker.suspend()
    whole, stream = (begin(server, COMPLETIONS, body | {"stream": stream}) for stream in (False, True))
    server.wait_status(lambda status: sum(status["requests"].values()) == 2, "both requests")
    with sdk(server) as client:
        endless = client.chat.completions.create(model="", messages=CHAT, stream=True, extra_body=ENDLESS)
        server.popen.terminate()
        wait_for(lambda: http_code(server, "/health") == 503, "the drain")
        assert refusal(server, COMPLETIONS, body | {"stream": True}).startswith("503")
        worker.resume()
        assert events(stream.getresponse().read())[-1]["usage"]["completion_tokens"] == 50
        assert json.load(whole.getresponse())["usage"]["completion_tokens"] == 50
        server.popen.terminate()
        with pytest.raises(openai.APIError) as caught:
            list(endless)
    assert (caught.value.body["type"], caught.value.body["code"]) == ("unavailable_error", 503)
    assert server.wait() == 0
