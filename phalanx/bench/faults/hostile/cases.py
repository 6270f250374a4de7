"""What hostile clients send. Each case returns what it got if that is right, and otherwise raises."""

import contextlib
import selectors
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc
import psutil

from phalanx.bench.faults.hostile.model import VOCAB_SIZE
from phalanx.bench.faults.hostile.target import HostileTarget, expect
from phalanx.client.messages import generate_request
from phalanx.protos import inference_pb2_grpc

DESCRIPTORS = 1024
"""The server's limit."""
IDLE_CONNECTIONS = DESCRIPTORS + 44
_CALLS = 4000
_STOP_IDS = list(range(25_000))
_PROMPTS = [f"Prompt {index}" for index in range(1024)]


@dataclass
class Scene:
    """What cases that overlap need to know of each other."""

    target: HostileTarget
    flooded: threading.Event = field(default_factory=threading.Event)
    """The idle connections are open, or have failed."""
    crowded: threading.Event = field(default_factory=threading.Event)
    """The greedy call is running, or has failed."""
    over: threading.Event = field(default_factory=threading.Event)
    killed_at: float | None = None


def many_stops(scene: Scene) -> str:
    choices = scene.target.served(128, prompt="Stops", n=128, min_tokens=4, max_tokens=4, stop_token_ids=_STOP_IDS)
    expect(all(choice["finish_reason"] == "length" for choice in choices), "a stop before min_tokens")
    return "served"


def long_prompt(scene: Scene) -> str:
    prompt = [index * 7919 % (VOCAB_SIZE - 1) for index in range(70_000)]
    scene.target.served(128, prompt=prompt, n=128, repetition_penalty=1.05, max_tokens=4)
    return "served"


def shared_stops(scene: Scene) -> str:
    scene.target.served(len(_PROMPTS), prompt=_PROMPTS, max_tokens=1, stop_token_ids=list(range(49_000)))
    return "served"


def shared_schema(scene: Scene) -> str:
    schema = {"type": "boolean", "description": "x" * 1_000_000}
    choices = scene.target.served(1024, prompt=_PROMPTS[:8], n=128, max_tokens=6, structured_outputs={"json": schema})
    expect({choice["text"] for choice in choices} <= {"true", "false"}, "text that breaks the schema")
    return "served"


def huge_regexes(scene: Scene) -> str:
    def status(index: int) -> int:
        constraint = {"regex": "((a{1000}){1000}){1000}"}
        return scene.target.complete(prompt=_PROMPTS[index], max_tokens=4, structured_outputs=constraint)[0]

    with ThreadPoolExecutor(12) as pool:
        statuses = list(pool.map(status, range(12)))
    expect(set(statuses) == {400}, f"statuses {dict(Counter(statuses))}")
    return "refused"


def plain_choice(scene: Scene) -> str:
    # So that it comes after the regexes.
    time.sleep(1)
    (choice,) = scene.target.served(1, prompt="Well?", max_tokens=8, structured_outputs={"choice": ["yes", "no"]})
    expect(choice["text"] in ("yes", "no"), f"the text {choice['text']!r}")
    return "served"


def huge_choice(scene: Scene) -> str:
    strings = [f"item {index * 7919}" for index in range(60_000)]
    status, reply = scene.target.complete(prompt="Which?", max_tokens=16, structured_outputs={"choice": strings})
    expect(status in (200, 400), f"status {status}")
    expect(status == 400 or reply["choices"][0]["text"] in strings, "text that is not a choice")
    return "served" if status == 200 else "refused"


def greedy_call(scene: Scene) -> str:
    """It asks for every place in the batch, and keeps asking until the other cases are over."""
    try:
        for _ in scene.target.stream(prompt=_PROMPTS[:2], n=128, max_tokens=8000, ignore_eos=True):
            scene.crowded.set()
            if scene.over.is_set():
                break
        expect(scene.crowded.is_set(), "no token")
    finally:
        scene.crowded.set()
    return "served"


def small_call(scene: Scene) -> str:
    scene.target.served(1, prompt="Small", max_tokens=2)
    return "served"


def many_calls(scene: Scene) -> str:
    """They wait for their connection, which a port that is full of idle ones may refuse at first."""
    request = generate_request("One of many", "", {"max_tokens": 1, "temperature": 0})
    metadata = (("authorization", f"Bearer {scene.target.server.api_key}"),)
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 1000)]
    with grpc.insecure_channel(scene.target.server.address("grpc"), options) as channel:
        start = inference_pb2_grpc.InferenceServiceStub(channel).Generate.future
        calls = [start(request, scene.target.left_s(), metadata, wait_for_ready=True) for _ in range(_CALLS)]
        codes = Counter(call.code().name for call in calls)
    summary = ", ".join(f"{count} {name}" for name, count in codes.items())
    expect(codes["OK"] and codes["OK"] + codes["RESOURCE_EXHAUSTED"] == _CALLS, summary)
    return summary


def idle_connections(scene: Scene) -> str:
    """More than the server has descriptors, on each port. They send nothing, and wait for the server to close them."""
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        try:
            for api in ("http", "grpc") * IDLE_CONNECTIONS:
                host, _, port = scene.target.server.address(api).rpartition(":")
                with contextlib.suppress(ConnectionError):
                    idle = stack.enter_context(socket.create_connection((host, int(port)), scene.target.left_s()))
                    selector.register(idle, selectors.EVENT_READ)
        finally:
            scene.flooded.set()
        while selector.get_map():
            ready = selector.select(scene.target.deadline - time.time())
            expect(ready, f"{len(selector.get_map())} are still open")
            for key, _ in ready:
                if _is_closed(key.fileobj):
                    selector.unregister(key.fileobj)
    with scene.target.server.client() as newcomer:
        newcomer.model_info(timeout_s=scene.target.left_s())
    return "all closed"


def _is_closed(connection: object) -> bool:
    assert isinstance(connection, socket.socket)
    try:
        return not connection.recv(1 << 16)
    except ConnectionError:
        return True


def kill_service(scene: Scene, service: psutil.Process) -> str:
    """Its worker dies with it, in the middle of a large step. A new service needs descriptors of the scheduler's."""
    finished = 0
    for piece in scene.target.stream(prompt="Kill", n=128, min_tokens=16, max_tokens=16, stop_token_ids=_STOP_IDS):
        if scene.killed_at is None:
            service.kill()
            scene.killed_at = time.time()
        finished += piece["finish_reason"] == "length"
    expect(finished == 128, f"{finished} of 128 completions")
    return "served"


CASES: dict[str, Callable[[Scene], str]] = {
    "greedy-call": greedy_call,
    "idle-connections": idle_connections,
    "small-call": small_call,
    "many-stops": many_stops,
    "long-prompt": long_prompt,
    "shared-stops": shared_stops,
    "shared-schema": shared_schema,
    "huge-regexes": huge_regexes,
    "plain-choice": plain_choice,
    "huge-choice": huge_choice,
    "many-calls": many_calls,
}
PROMPT_CASES = ("small-call", "huge-regexes", "plain-choice", "huge-choice")
"""Those for which a long wait is itself the fault."""
