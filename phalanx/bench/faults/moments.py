"""Faults at the moments when the KV mirror could go wrong. None may change a stream."""

import itertools
import json
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from phalanx.bench.deployment import Deployment, Process, Server
from phalanx.bench.faults.injection import FaultyDeployment
from phalanx.bench.faults.recover import verdict
from phalanx.bench.faults.setting import Bench, Row
from phalanx.bench.faults.streams import Call, Streams, long_calls, undisturbed
from phalanx.formats.hub import CONFIG
from phalanx.formats.text_config import text_config

FAULTS = ("layer", "chunk", "prefix-hit", "eviction", "preemption", "restore", "late-waker")

_FLAGS = "--num-gpu-blocks-override", 24, "--max-model-len", 256, "--max-num-batched-tokens", 48
_SHORT = long_calls(3, shared=20, own=10, max_tokens=24)
_CALLS = {
    "layer": _SHORT,
    "chunk": long_calls(2, shared=0, own=120, max_tokens=20, first=1),
    "prefix-hit": long_calls(2, shared=70, own=8, max_tokens=20, first=2),
    "eviction": long_calls(5, shared=0, own=90, max_tokens=20, first=3),
    # They fit the cache when they begin, and not when they end.
    "preemption": long_calls(4, shared=0, own=70, max_tokens=60, first=4),
    "restore": long_calls(3, shared=20, own=70, max_tokens=24, first=5),
    "late-waker": long_calls(4, shared=20, own=50, max_tokens=40, first=6),
}


def table(bench: Bench) -> Iterator[Row]:
    moments = list(filter(bench.setting.wants, FAULTS))
    with Deployment() as deployment:
        server = deployment.serve(bench.model, "-tp", bench.size, "--standby", 0)
        server.wait_serving()
        judge = undisturbed(server, [call for moment in moments for call in _CALLS[moment]])
    with FaultyDeployment() as deployment:
        # Shards of their own, since `serve` would kill a frozen one.
        started = [deployment.shard() for _ in range(bench.size + 1)]
        shards = {shard.logged(event="Waiting for a scheduler")["address"]: shard for shard in started}
        server = deployment.scheduler(bench.model, list(shards), "-tp", bench.size, *_FLAGS)
        trials = _Trials(bench, deployment, server, shards)
        for moment in moments:
            for case, disturb in trials.cases(moment):
                before = server.wait_serving()
                seen = [stream for streams in disturb(_CALLS[moment]) for stream in streams.finish()]
                after, resumed = server.wait_serving(), server.log(lifecycle="resume")
                recoveries = [line for line in resumed if line["epoch"] > before["epoch"]]
                tokens = {name: sum(line[name] for line in recoveries) for name in ("kept_tokens", "recomputed_tokens")}
                checked = verdict(
                    judge(seen),
                    # A hybrid goes back to a saved state, and has none yet in a prompt's first chunks.
                    kept_in_part=tokens["kept_tokens"] or (moment == "chunk" and after["states"]["total"]),
                    preempted=moment != "preemption" or after["preemptions"] > before["preemptions"],
                )
                yield {"case": case, "teardowns": after["epoch"] - before["epoch"], **tokens, **checked}


class _Trials:
    """Each disturbs some calls, and yields their streams."""

    def __init__(self, bench: Bench, deployment: FaultyDeployment, server: Server, shards: dict[str, Process]) -> None:
        config = text_config(json.loads(Path(bench.model, CONFIG).read_text()))
        self._layers = config.get("num_hidden_layers") or config.get("n_layer") or len(config["layers_block_type"])
        self._deployment = deployment
        self._server = server
        self._shards = shards
        self._ranks = itertools.cycle(range(bench.size))

    def cases(self, moment: str) -> Iterator[tuple[str, Callable[[Sequence[Call]], Iterator[Streams]]]]:
        if moment == "layer":
            for layer in range(self._layers):
                yield f"layer {layer}", lambda calls: self._together(calls, f"layer-{layer}", 3)  # noqa: B023
        elif moment in ("chunk", "preemption"):
            yield moment, lambda calls: self._together(calls, moment)
        else:
            yield moment, getattr(self, f"_{moment.replace('-', '_')}")

    def _together(self, calls: Sequence[Call], at: str, after_tokens: int = 0) -> Iterator[Streams]:
        order = None if after_tokens else self._kill(at)
        # Only calls that overlap run out of blocks, and a fast model may end one before the next has come.
        with Streams(self._server, calls, repeat=bool(after_tokens) or at == "preemption") as streams:
            streams.wait_for_tokens(after_tokens)
            self._deployment.struck_at(order or self._kill(at))
            yield streams

    def _prefix_hit(self, calls: Sequence[Call]) -> Iterator[Streams]:
        with Streams(self._server, calls[:1]) as streams:
            yield streams
        yield from self._together(calls[1:], "prefix-hit")

    def _eviction(self, calls: Sequence[Call]) -> Iterator[Streams]:
        """The first ones fill the cache, and the last ones find what is left of them."""
        for call in calls[:-1]:
            with Streams(self._server, [call]) as streams:
                yield streams
        with Streams(self._server, calls[-2:-1], repeat=True) as running:
            running.wait_for_tokens()
            yield from self._together(calls[-1:], "eviction")
            yield running
        with Streams(self._server, calls) as streams:
            yield streams

    def _restore(self, calls: Sequence[Call]) -> Iterator[Streams]:
        second = self._deployment.inject("kill", None, at="restore")
        for streams in self._together(calls, "decode", 3):
            self._deployment.struck_at(second)
            yield streams

    def _late_waker(self, calls: Sequence[Call]) -> Iterator[Streams]:
        """A shard freezes just before it writes to the mirror, and writes once others have gone on without it."""
        server, rank = self._server, next(self._ranks)
        status = server.wait_serving(standbys=1)
        with Streams(server, calls, repeat=True) as streams:
            streams.wait_for_tokens(3)
            self._deployment.struck_at(self._deployment.inject("freeze-shard", rank, at="save"))
            enough = server.wait_serving(status["epoch"] + 1)["generated_tokens"] + 400
            server.wait_status(lambda status: status["generated_tokens"] > enough, "the cache to turn over")
            os.killpg(self._shards[status["shards"][rank]["address"]].pid, signal.SIGCONT)
            server.wait_serving(standbys=1)
            self._deployment.struck_at(self._deployment.inject("kill", rank, at="decode"))
            yield streams

    def _kill(self, at: str) -> Path:
        return self._deployment.inject("kill", next(self._ranks), at)
