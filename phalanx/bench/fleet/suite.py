"""What the KV store buys when a whole replica is lost, and between replicas of different sizes."""

import contextlib
import secrets
import signal
import time
from collections.abc import Iterator, Sequence

from phalanx.bench.deployment import Deployment, Server
from phalanx.bench.faults.recover import verdict
from phalanx.bench.faults.setting import Bench, Row, problems
from phalanx.bench.faults.streams import Call, Stream, Streams, long_calls
from phalanx.bench.fleet import valkey
from phalanx.bench.fleet.replica import ReplicaProcesses, ready_replicas
from phalanx.protos import BLOCK_SIZE

CASES = ("store", "no-store", "other-size")
STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 16, 500, 96
_TOKENS_BEFORE_THE_KILL = 4


def table(bench: Bench) -> Iterator[Row]:
    for case in filter(bench.setting.wants, CASES):
        if case != "no-store" and not valkey.is_installed():
            yield {"case": case, "skipped": f"no {valkey.PROGRAM} here"}
            continue
        with contextlib.ExitStack() as stack:
            store = None if case == "no-store" else stack.enter_context(valkey.Valkey())
            deployment = stack.enter_context(
                Deployment({"PHALANX_KV_STORE_SECRET": secrets.token_hex(16)} if store else {})
            )
            flags = ("--kv-store", store.url) if store else ()
            run = _share_between_sizes if case == "other-size" else _kill_replica
            yield {"case": case, **run(deployment, bench.model, flags)}


def _kill_replica(deployment: Deployment, model: str, flags: Sequence[object]) -> Row:
    """One replica has all the streams, and is killed with its mirror. An idle one takes them over."""
    victim, heir = (ReplicaProcesses(deployment, model, 1, flags) for _ in range(2))
    gateway = deployment.gateway([victim.address, heir.address])

    def wait_until_ready(*replicas: ReplicaProcesses) -> None:
        addresses = {replica.address for replica in replicas}
        gateway.wait_status(lambda status: ready_replicas(status) == addresses, f"{len(addresses)} replicas were ready")

    wait_until_ready(victim, heir)
    # A replica that has served before knows how fast it prefills, and has touched its memory.
    _finish(heir.scheduler, long_calls(2, 0, PROMPT_TOKENS, max_tokens=2, first=1))
    before = _prefilled_tokens(heir.scheduler)
    heir.signal_all(signal.SIGSTOP)
    wait_until_ready(victim)
    with Streams(gateway, calls := long_calls(STREAMS, 0, PROMPT_TOKENS, OUTPUT_TOKENS)) as streams:
        victim.scheduler.wait_status(lambda status: sum(status["requests"].values()) == STREAMS, "every stream's start")
        heir.signal_all(signal.SIGCONT)
        wait_until_ready(victim, heir)
        streams.wait_for_tokens(_TOKENS_BEFORE_THE_KILL)
        moving = [stream for stream in streams.all if not stream.ended]
        in_flight = sum(PROMPT_TOKENS + len(stream.token_ids) for stream in moving)
        struck_at = time.time()
        victim.signal_all(signal.SIGKILL)
        seen = streams.finish()
    pauses_s = [stream.longest_pause_s(struck_at) for stream in moving] or [0]
    prefilled = _prefilled_tokens(heir.scheduler) - before
    return {
        "streams": len(moving),
        "tokens_in_flight": in_flight,
        "shortest_pause_s": min(pauses_s),
        "longest_pause_s": max(pauses_s),
        "prefilled_again": prefilled,
        **_verdict(heir.scheduler, calls, seen, restored=not flags or prefilled < in_flight / 2),
    }


def _share_between_sizes(deployment: Deployment, model: str, flags: Sequence[object]) -> Row:
    """A replica of one shard computes a prompt, and a replica of three is then sent the same."""
    one, three = (ReplicaProcesses(deployment, model, size, flags).scheduler for size in (1, 3))
    one.wait_serving()
    three.wait_serving()
    calls = long_calls(1, 0, length := 4 * PROMPT_TOKENS, max_tokens=16)
    (computed,) = _finish(one, calls)
    one.wait_status(lambda status: status["kv_store"]["written_pages"] >= length // BLOCK_SIZE, "writing the pages", 60)
    (restored,) = _finish(three, calls)
    prefilled = _prefilled_tokens(three)
    checks = {"the_same_bits": restored.content == computed.content} if three.status()["device"] == "cpu" else {}
    return {
        "prompt_tokens": length,
        "prefilled_again": prefilled,
        "problems": problems(finished=restored.finish_reason, restored=prefilled < length / 2, **checks),
    }


def _finish(server: Server, calls: Sequence[Call]) -> list[Stream]:
    with Streams(server, calls) as streams:
        return streams.finish()


def _prefilled_tokens(server: Server) -> int:
    """The tokens that its steps have computed, less one for each token that they generated or guessed wrongly."""
    status = server.wait_status(lambda status: not status["requests"]["running"], "becoming idle")
    wrong = status["speculation"]["guessed_tokens"] - status["speculation"]["accepted_tokens"]
    return int(server.metric("vllm:iteration_tokens_total_sum") - status["generated_tokens"] - wrong)


def _verdict(replica: Server, calls: Sequence[Call], seen: Sequence[Stream], **checks: object) -> Row:
    """The undisturbed run comes last and has a salt of its own, so that neither run finds the other's pages."""
    counts = {"failed": sum(not stream.finish_reason for stream in seen)}
    # On a GPU the last bits of a result depend on its batch.
    if replica.status()["device"] == "cpu":
        expected = _finish(replica, [(prompt, options | {"cache_salt": "undisturbed"}) for prompt, options in calls])
        counts["changed"] = sum(one.content != other.content for one, other in zip(seen, expected, strict=True))
    return verdict(counts, **checks)
