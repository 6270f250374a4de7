"""Which thread does the work of a large request. The server is real, and notes what its event loop calls."""

import collections
import sys

import pytest

from phalanx.bench.deployment import Deployment, Server
from tests.scheduler.api.http.calls import COMPLETIONS, ask, begin, events

WATCHED = """
import asyncio, json, os, threading
from phalanx import cli
from phalanx.scheduler import request
from phalanx.scheduler.api.http.openai import replies
from phalanx.scheduler.api.http import bodies, routes

turn, run = [0], asyncio.Handle._run
def count_turn(handle):
    turn[0] += 1
    run(handle)
asyncio.Handle._run = count_turn

def watch(owner, name):
    work = getattr(owner, name)
    def watched(*arguments):
        on_loop = threading.current_thread() is threading.main_thread()
        line = {"level": "info", "event": "work", "name": name, "turn": turn[0] if on_loop else None}
        os.write(1, json.dumps(line).encode() + b"\\n")
        return work(*arguments)
    setattr(owner, name, watched)

watch(bodies.Shape, "add"), watch(bodies, "_parse"), watch(request.Sampling, "__post_init__"), watch(routes, "_json")
watch(replies.OpenAiReply, "whole"), watch(replies.OpenAiReply, "events")
cli.main()
"""


@pytest.fixture(scope="module")
def server(shards, tiny):
    with Deployment() as deployment:
        arguments = ["scheduler", str(tiny), "--device", "cpu", "--shards", *shards.addresses(1)]
        server = Server([sys.executable, "-c", WATCHED, *arguments], deployment.environment, deployment.folder / "log")
        server.wait_serving()
        yield server
        server.popen.terminate()
        assert server.wait() == 0


def work_during(server, call):
    before = len(server.log(event="work"))
    call()
    return server.log(event="work")[before:]


def test_a_large_request_is_measured_parsed_checked_and_answered_in_threads(server):
    def call():
        body = {"prompt": 8 * ["a"], "n": 128, "max_tokens": 1, "user": 100_000 * "a"}
        assert len(ask(server, COMPLETIONS, body)[1]["choices"]) == 1024
        assert ask(server, "/detokenize", {"tokens": 100_000 * [97]})[0] == 200

    work = work_during(server, call)
    assert {line["name"] for line in work} == {"add", "_parse", "__post_init__", "whole", "_json"}
    assert [line for line in work if line["turn"]] == []


def test_a_stream_of_many_completions_gives_up_the_loop(server):
    def call():
        connection = begin(server, COMPLETIONS, {"prompt": 8 * ["a"], "n": 128, "max_tokens": 1, "stream": True})
        assert len(events(connection.getresponse().read())) == 1024
        connection.close()

    turns = collections.Counter(line["turn"] for line in work_during(server, call) if line["name"] == "events")
    assert (turns.total(), max(turns.values()) <= 100) == (1024, True)
