"""Steady load from our client, and from gRPC and HTTP clients that never try twice."""

import http.client
import itertools
import json
import threading
import time
from dataclasses import dataclass, field

import grpc

from phalanx.bench.deployment import wait_for
from phalanx.client import Client
from phalanx.protos import inference_pb2 as pb
from phalanx.protos.inference_pb2_grpc import InferenceServiceStub

PROMPT = "Once upon a time"
SAMPLING = {"max_tokens": 8, "temperature": 1, "seed": 7, "ignore_eos": True}
_INTERVAL_S = 0.5
_MOST_OPEN = 6
"""Of a kind, so that a busy machine does not fall ever further behind."""


@dataclass
class Request:
    kind: str
    began_at: float = field(default_factory=time.time)
    ended_at: float | None = None
    text: str = ""
    error: str = ""


class Callers:
    """Each method yields the text of one stream."""

    def __init__(self, ip, api_key):
        self._ip = ip
        self._authorization = ("authorization", f"Bearer {api_key}")
        # HAProxy cannot send a request again if it is larger than a buffer.
        self._padding = itertools.cycle(["", 40_000 * "a"])
        self.client = Client(f"{ip}:50051", api_key=api_key)
        self._channel = grpc.insecure_channel(
            f"{ip}:50051", [("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)]
        )

    def ours(self, **sampling):
        for response in self.client.stream(PROMPT, timeout_s=90, **SAMPLING | sampling):
            yield response.text

    def grpc(self, **sampling):
        request = pb.GenerateRequest(prompt=PROMPT, sampling=SAMPLING | sampling)
        call = InferenceServiceStub(self._channel).GenerateStream(request, 90, [self._authorization])
        try:
            for response in call:
                yield response.text
        finally:
            call.cancel()
        assert response.finish_reason, "The stream ended early."

    def http(self, **sampling):
        connection = http.client.HTTPConnection(self._ip, 8000, timeout=90)
        body = json.dumps({"prompt": PROMPT, "stream": True, "user": next(self._padding), **SAMPLING | sampling})
        try:
            headers = dict([self._authorization, ("content-type", "application/json")])
            connection.request("POST", "/v1/completions", body, headers)
            with connection.getresponse() as response:
                assert response.status == 200, response.read()
                for line in response:
                    if line.startswith(b"data: [DONE]"):
                        return
                    if line.startswith(b"data: "):
                        yield json.loads(line[6:])["choices"][0]["text"]
            raise AssertionError("The stream ended early.")
        finally:
            connection.close()


KINDS = ("ours", "grpc", "http")


class Load:
    def __init__(self, callers):
        self.requests = []
        self._callers = callers
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=(kind,), daemon=True) for kind in KINDS]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, error, *_):
        if not error:
            self._wait_for_each_kind()
        self._stopping.set()
        for thread in self._threads:
            thread.join(100)

    def _wait_for_each_kind(self):
        since = time.time()

        def kinds():
            return {request.kind for request in list(self.requests) if request.began_at > since and request.ended_at}

        wait_for(lambda: kinds() == set(KINDS), "a request of each kind")

    def _run(self, kind):
        """Requests begin on a timer, so that a stuck one does not hide what happens to the next."""
        calls = []
        while not self._stopping.wait(_INTERVAL_S if calls else 0):
            if sum(call.is_alive() for call in calls) >= _MOST_OPEN:
                continue
            self.requests.append(request := Request(kind))
            calls.append(threading.Thread(target=self._call, args=(request,), daemon=True))
            calls[-1].start()
        for call in calls:
            call.join()

    def _call(self, request):
        try:
            for text in getattr(self._callers, request.kind)():
                request.text += text
        except Exception as error:
            request.error = repr(error)
        request.ended_at = time.time()
