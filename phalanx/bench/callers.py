"""One timed request, to any OpenAI-compatible server or to our gRPC API."""

import contextlib
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from phalanx.client import AsyncClient
from phalanx.errors import PhalanxError, UnavailableError, first_line


@dataclass
class Trace:
    sent_at: float = field(default_factory=time.perf_counter)
    chunks_at: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str = ""


Caller = Callable[[str, int], Awaitable[Trace]]
"""Completes a prompt by a number of tokens, by default greedily, and past any end token."""


@contextlib.asynccontextmanager
async def grpc_caller(address: str, api_key: str | None, chat: bool) -> AsyncIterator[Caller]:
    async def call(text: str, output_len: int) -> Trace:
        trace, prompt = Trace(), [{"role": "user", "content": text}] if chat else text
        try:
            async for part in client.stream(prompt, max_tokens=output_len, temperature=0, ignore_eos=True):
                trace.chunks_at.append(time.perf_counter())
                trace.prompt_tokens, trace.output_tokens = part.usage.prompt_tokens, part.usage.completion_tokens
        except PhalanxError as error:
            trace.error = str(error)
        return trace

    async with AsyncClient(address, api_key=api_key, failover_s=0) as client:
        await client.model_info(timeout_s=30)
        yield call


@contextlib.asynccontextmanager
async def openai_caller(
    base_url: str, api_key: str | None, chat: bool, model: str | None, temperature: float = 0
) -> AsyncIterator[Caller]:
    import aiohttp

    root = (base_url if "://" in base_url else f"http://{base_url}").rstrip("/").removesuffix("/v1") + "/v1"

    async def call(text: str, output_len: int) -> Trace:
        prompt = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
        body = {"model": model, **prompt, "max_tokens": output_len, "temperature": temperature, "ignore_eos": True}
        trace, options = Trace(), {"stream": True, "stream_options": {"include_usage": True}}
        try:
            async with session.post(f"{root}/{'chat/' * chat}completions", json=body | options) as response:
                if response.status != 200:
                    raise ValueError(f"HTTP {response.status}: {(await response.text())[:300]}")
                await _read_events(response.content, trace)
        except (aiohttp.ClientError, OSError, ValueError, TypeError, AttributeError) as error:
            trace.error = first_line(error)
        return trace

    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    patience = aiohttp.ClientTimeout(sock_connect=30, sock_read=3600)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers=headers, timeout=patience
    ) as session:
        try:
            if not model:
                async with session.get(f"{root}/models", raise_for_status=True) as listing:
                    model = (await listing.json())["data"][0]["id"]
        except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
            raise UnavailableError(f"Cannot list the models at {root}: {first_line(error)}") from None
        yield call


async def _read_events(lines: Any, trace: Trace) -> None:
    is_finished = False
    async for line in lines:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        event = json.loads(line[5:])
        if event.get("error"):
            raise ValueError(json.dumps(event["error"])[:300])
        for choice in event.get("choices") or ():
            is_finished |= bool(choice.get("finish_reason"))
            # A chat opens with its role, and some servers end with an empty chunk. Neither is a token.
            if (
                choice.get("text")
                or (choice.get("delta") or {}).get("content")
                or (is_finished and not trace.chunks_at)
            ):
                trace.chunks_at.append(time.perf_counter())
        if usage := event.get("usage"):
            trace.prompt_tokens, trace.output_tokens = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)
    if not is_finished:
        raise ValueError("The stream ended with no finish_reason.")
    trace.output_tokens = trace.output_tokens or len(trace.chunks_at)
