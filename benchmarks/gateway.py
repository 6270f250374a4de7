"""What a gateway costs and how well it routes, in front of replicas whose shards have no model.

    python -m benchmarks.gateway [--only chats,first-token,streams]

docs/fleet.md has the method.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import signal
import statistics
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import grpc
import psutil

from benchmarks.scheduler import CONTEXT, FLAGS, Case, Load, instant_deployment
from phalanx.bench.callers import Caller, grpc_caller, openai_caller
from phalanx.bench.deployment import Server, wait_for
from phalanx.bench.fleet.replica import ready_replicas
from phalanx.bench.results import check_writable, write_results
from phalanx.client import AsyncClient
from phalanx.errors import PhalanxError
from phalanx.host.descriptors import allow_more_files
from phalanx.net import event_loop

Row = dict[str, Any]

REPLICAS = 3
WORDS = " ".join(topics.values()).split()
CACHE_BLOCKS = 2000
"""Of each replica. The large replica has as many as all of them together."""
SYSTEM_PROMPTS, SYSTEM_WORDS, TURNS, TURN_WORDS, REPLY_TOKENS, OPEN_TURNS = 2, 150, 8, 50, 16, 12
STREAM_STEP_MS = 40


class Servers(NamedTuple):
    gateway: Server
    replicas: list[Server]
    large: Server | None


@contextlib.contextmanager
def serving(step_ms: int, count: int, blocks: int | None = None) -> Iterator[Servers]:
    """With `blocks`, that is all the cache that a replica has, and a large replica stands apart from the gateway."""
    with instant_deployment(step_ms) as (deployment, folder):

        def serve(share: int) -> Server:
            cache = ("--num-gpu-blocks-override", share * blocks, "--kv-mirror-memory-bytes", 0) if blocks else ()
            return deployment.serve(folder, *FLAGS, "--max-num-seqs", 1024, *cache)

        replicas, large = [serve(1) for _ in range(count)], serve(count) if blocks else None
        gateway = deployment.gateway([replica.address("grpc") for replica in replicas], "--log-level", "info")
        gateway.wait_status(lambda status: len(ready_replicas(status)) == count, "every replica was ready")
        if large:
            large.wait_serving()
        yield Servers(gateway, replicas, large)


def text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))


async def measure_hit_rate(servers: Sequence[Server], chats: int, salt: str) -> float:
    """The share of prompt tokens that were cached. Chats take their turns in a random order, and servers in turn."""
    rng = random.Random(chats)
    systems = [{"role": "system", "content": text(rng, SYSTEM_WORDS)} for _ in range(SYSTEM_PROMPTS)]
    idle, usages = [[rng.choice(systems)] for _ in range(chats)], []

    async def take_turns(clients: Iterator[AsyncClient]) -> None:
        while idle:
            chat = idle.pop(rng.randrange(len(idle)))
            chat.append({"role": "user", "content": text(rng, TURN_WORDS)})
            reply = await next(clients).generate(chat, max_tokens=REPLY_TOKENS, ignore_eos=True, cache_salt=salt)
            chat.append({"role": "assistant", "content": reply.text})
            usages.append(reply.usage)
            if len(chat) < 2 * TURNS:
                idle.append(chat)

    async with contextlib.AsyncExitStack() as stack:
        opened = [await stack.enter_async_context(AsyncClient(each.address("grpc"), failover_s=0)) for each in servers]
        clients = itertools.cycle(opened)
        await asyncio.gather(*(take_turns(clients) for _ in range(OPEN_TURNS)))
    return sum(usage.cached_tokens for usage in usages) / sum(usage.prompt_tokens for usage in usages)


def chats(arguments: argparse.Namespace) -> Iterator[Row]:
    """Turns without a gateway show what routing by load alone would give."""
    with serving(1, REPLICAS, CACHE_BLOCKS) as (gateway, replicas, large):
        assert large
        for count in arguments.chats:
            setups = {"one_large": [large], "gateway": [gateway], "in_turn": replicas}
            rates, served = {}, [0]
            for name, servers in setups.items():
                before = [replica.status()["generated_tokens"] for replica in replicas]
                rates[name] = event_loop.run(measure_hit_rate(servers, count, f"{name} {count}"))
                if name == "gateway":
                    served = [r.status()["generated_tokens"] - was for r, was in zip(replicas, before, strict=True)]
            yield {
                "chats": count,
                **rates,
                "gateway_over_large": rates["gateway"] / rates["one_large"],
                "busiest_share": max(served) / sum(served),
            }


@contextlib.asynccontextmanager
async def caller_of(server: Server, api: str) -> AsyncIterator[Caller]:
    address = server.address(api.lower())
    opening = grpc_caller(address, None, True) if api == "gRPC" else openai_caller(address, None, True, None)
    async with opening as call:
        yield call


async def first_token_ms(call: Caller, prompt: str) -> float:
    if (trace := await call(prompt, 2)).error:
        raise PhalanxError(trace.error)
    return 1e3 * (trace.chunks_at[0] - trace.sent_at)


async def measure_first_token(gateway: Server, replica: Server, api: str, words: int, pairs: int) -> Row:
    """Each pair is a new chat to the replica and one to the gateway, in alternate order."""
    rng, times = random.Random(f"{api} {words}"), []
    async with caller_of(replica, api) as direct, caller_of(gateway, api) as relayed:
        for index in range(pairs + (warm_up := 10)):
            pair = {}
            for call in (direct, relayed)[:: 1 if index % 2 else -1]:
                # The last call's clean-up would otherwise compete with this call for the cores.
                await asyncio.sleep(0.005)
                pair[call] = await first_token_ms(call, text(rng, words))
            times.append((pair[direct], pair[relayed]))
    direct_ms, gateway_ms = map(statistics.median, zip(*times[warm_up:], strict=True))
    low, median, high = statistics.quantiles(through - straight for straight, through in times[warm_up:])
    added = {"added_ms": median, "quartile_1": low, "quartile_3": high}
    return {"api": api, "prompt_words": words, "direct_ms": direct_ms, "gateway_ms": gateway_ms, **added}


def first_token(arguments: argparse.Namespace) -> Iterator[Row]:
    """With steps that take no time, the later tokens compete with the first for this machine's cores."""
    for step_ms in arguments.step_ms:
        with serving(step_ms, 1) as (gateway, (replica,), _):
            for api, words in itertools.product(("gRPC", "HTTP"), (50, 2000)):
                row = event_loop.run(measure_first_token(gateway, replica, api, words, arguments.pairs))
                yield {"step_ms": step_ms, **row}


async def measure_streams(servers: Servers, api: str, count: int, duration_s: float) -> Row:
    gateway, process = servers.gateway, psutil.Process(servers.gateway.pid)

    def running() -> int:
        return sum(replica.status()["requests"]["running"] for replica in servers.replicas)

    def counters() -> list[float]:
        tokens = gateway.status()["generated_tokens"]
        return [sum(process.cpu_times()[:2]), time.monotonic(), tokens, *(load.responses for load in loads)]

    async with grpc.aio.insecure_channel(gateway.address("grpc")) as channel, caller_of(gateway, api) as call:
        loads, tasks = [Load(gateway, channel) for _ in range(count)], []
        for load in loads:
            tasks.append(asyncio.create_task(load.request(Case(api, prompt_len=100), CONTEXT)))
            if len(tasks) % 100 == 0 or len(tasks) == count:
                await asyncio.to_thread(wait_for, lambda: running() == len(tasks), "the streams to run", 60, 0.05)
        await asyncio.sleep(1)
        before = await asyncio.to_thread(counters)
        await asyncio.sleep(duration_s)
        after = await asyncio.to_thread(counters)
        newcomers = [await first_token_ms(call, text(random.Random(), 50)) for _ in range(5)]
        resident, ended = process.memory_info().rss, sum(task.done() for task in tasks)
        for task in tasks:
            task.cancel()
        await asyncio.to_thread(wait_for, lambda: not running(), "the streams to end", 60)
    cpu_s, wall_s, tokens, *responses = (b - a for a, b in zip(before, after, strict=True))
    return {
        "api": api,
        "streams": count,
        "ended_or_silent": ended + responses.count(0),
        "tokens_per_s": round(tokens / wall_s),
        "most_tokens_per_s": count * 1000 // STREAM_STEP_MS,
        "tokens_a_response": tokens / sum(responses),
        "gateway_cores": cpu_s / wall_s,
        "resident_mib": resident >> 20,
        "first_token_ms": statistics.median(newcomers),
    }


def streams(arguments: argparse.Namespace) -> Iterator[Row]:
    allow_more_files(arguments.streams)
    with serving(STREAM_STEP_MS, REPLICAS) as servers:
        for api in ("gRPC", "HTTP"):
            yield event_loop.run(measure_streams(servers, api, arguments.streams, arguments.duration))


PARTS = {"chats": chats, "first-token": first_token, "streams": streams}


def part_names(given: str) -> list[str]:
    if unknown := [name for name in given.split(",") if name not in PARTS]:
        raise argparse.ArgumentTypeError(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    return given.split(",")


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", type=part_names, default=list(PARTS), help="parts to run, with commas")
    parser.add_argument("--chats", type=int, nargs="+", default=[60, 150], help="a run for each number of chats")
    parser.add_argument("--pairs", type=int, default=100, help="of first tokens, for each API and length")
    parser.add_argument("--step-ms", type=int, nargs="+", default=[0, 10], help="the shards' times, for first tokens")
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--duration", type=float, default=3, help="seconds for which the streams are measured")
    parser.add_argument("--output-json")
    arguments = parser.parse_args(words)
    check_writable(arguments.output_json)
    results: dict[str, list[Row]] = {}
    for name in arguments.only:
        results[name] = []
        for row in PARTS[name](arguments):
            if not results[name]:
                print(f"\n{name}\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
            results[name].append(row)
            print(f"| {' | '.join(f'{v:.2f}' if isinstance(v, float) else str(v) for v in row.values())} |", flush=True)
    write_results(arguments.output_json, "gateway", vars(arguments), results)


if __name__ == "__main__":
    # So that the servers are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
