"""Checks that a drafter changes no token and no log-probability."""

import json
import sys
import urllib.request
from typing import Any

from benchmarks.comparison.workloads import WORKLOADS
from phalanx.bench.deployment import Server

_TOKENS = 64


def check_same_bits(plain: Server, drafting: list[Server], work: str) -> None:
    _, prompt, _, temperature = WORKLOADS[work]
    body = {"messages": [{"role": "user", "content": prompt()}], "max_tokens": _TOKENS, "ignore_eos": True}
    body |= {"temperature": temperature, "seed": 1, "logprobs": True, "top_logprobs": 3}
    expected = _answer(plain, body)
    for server in drafting:
        before = server.status()["drafter"]["accepted_tokens"]
        if _answer(server, body) != expected:
            raise SystemExit(f"A drafter changed the answer to {body}.")
        accepted = server.status()["drafter"]["accepted_tokens"] - before
        print(f"{work}: the same bits, with {accepted} of {_TOKENS} tokens from the drafter", file=sys.stderr)


def _answer(server: Server, body: dict[str, Any]) -> Any:
    url, headers = f"http://{server.address('http')}/v1/chat/completions", {"content-type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)["choices"]
