"""CUDA graphs of short steps, none of which is trusted until it has agreed with an eager run."""

import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor

from phalanx.host.logs import log
from phalanx.kernels.ops import Ops
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group, GroupAbortedError, PeerLostError
from phalanx.shard.device.self_check import explain
from phalanx.shard.device.staging import Staging
from phalanx.shard.reporter import Findings
from phalanx.shard.runner.graph_sizes import Size, commonest_first, smallest_fit
from phalanx.shard.runner.inputs import Inputs, Variant, ints
from phalanx.shard.runner.replays import Eager, Forward, Head, wait_for_device

_TOLERANCE = 0.05
"""How far a replay may be from an eager run, as a share of a row's norm. NCCL and cuBLAS may sum in another order."""
_SETS_AT_ONCE = 2

_Key = tuple[Size, Variant]


class Graphs(Eager):
    """A size runs eagerly when it is first met, and is captured when it is next met. Every rank gets the same steps, so
    all capture together. They vote on the outcome, because their collectives must keep the same sizes.
    """

    def __init__(
        self,
        forward: Forward,
        sizes: Sequence[Size],
        width: int,
        ops: Ops,
        group: Group,
        proven: Collection[str],
        findings: Findings,
        has_adapters: bool = False,
    ) -> None:
        """`proven` names the sizes that passed their check in an earlier epoch."""
        super().__init__(forward)
        self.sizes = list(sizes)
        self._ops = ops
        self._group, self._proven, self._findings = group, set(proven), findings
        self._tolerance = 0 if ops.deterministic else _TOLERANCE
        # Every graph leaves its result here, so all can share one pool and be replayed in any order.
        self._output = torch.empty(max(s.tokens for s in sizes), width, dtype=ops.activation_dtype, device=ops.device)
        self._pool = torch.cuda.graph_pool_handle()
        self._has_adapters = has_adapters
        self._warm: set[str] = set()
        self._graphs: dict[_Key, torch.cuda.CUDAGraph] = {}
        self.partner: Graphs | None = None
        """The drafter's graphs for the model's, and the other way round. They share a stream."""

    def next_missing(self, weights: int) -> _Key | None:
        variants = [Variant(weights), Variant(weights, True)] if self._has_adapters else [Variant(weights)]
        keys = itertools.product(commonest_first(self.sizes), variants)
        return next((key for key in keys if key not in self._graphs), None)

    def padding(self, step: pb.StepRequest) -> Size | None:
        return smallest_fit(self.sizes, len(ints(step.token_ids)), len(ints(step.query_lens)))

    def run(self, inputs: Inputs, rows: Tensor | None, head: Head, staging: Staging) -> Tensor:
        # A check may fail in the middle of a run, whose later steps keep their padding.
        if not inputs.padded_to or inputs.padded_to not in self.sizes:
            return super().run(inputs, rows, head, staging)
        # A graph computes every row, so that it does not depend on which are wanted.
        key = inputs.padded_to, inputs.variant
        hidden = self._run(key, inputs, functools.partial(self._forward, inputs, None), staging)
        # The head stays outside: it is two launches, and would be most of each graph's memory.
        return head(hidden if rows is None else self._ops.take_rows(hidden, rows))

    def destroy(self, path: str | None = None) -> None:
        """Not left to garbage collection: NCCL's abort waits for them, and a traceback may still refer to one."""
        self.sizes = [size for size in self.sizes if path not in (None, size.path)]
        # A reset frees the stream's cuBLAS workspace, which every graph uses. So all others are captured again.
        self._reset()
        if partner := self.partner:
            self.partner = partner if path else None
            partner._reset()

    def _reset(self) -> None:
        while self._graphs:
            self._graphs.popitem()[1].reset()
        # torch asserts if a pool is used after its last graph has gone, or after a capture into it has failed.
        self._pool = torch.cuda.graph_pool_handle()

    def _run(self, key: _Key, inputs: Inputs, forward: Callable[[], Tensor], staging: Staging) -> Tensor:
        """For one key, `forward` must always read the same addresses."""
        if key in self._graphs:
            return self._replay(key)
        if (name := self._name(key)) not in self._warm:
            self._warm.add(name)
            return forward()
        self._make_room_for(inputs.variant.weights, staging)
        if name not in self._proven:
            return self._capture_and_check(key, inputs, forward, staging)
        if not self._capture(key, forward):
            raise RuntimeError(f"The CUDA graph {key[0]} could be captured before, and now cannot.")
        return self._replay(key)

    def _make_room_for(self, weights: int, staging: Staging) -> None:
        """Ranks drop a set of weights at different steps, and must lose graphs at the same one.

        So the graphs of a dropped set stay, never replayed, until a step needs a graph for one set too many.
        """
        if len({variant.weights for _, variant in self._graphs} | {weights}) > _SETS_AT_ONCE:
            self._wait_for_device(staging)
            self._reset()
            if self.partner:
                self.partner._reset()
            # torch would free the old pools only when memory ran out, and it cannot do that during a capture.
            torch.cuda.empty_cache()

    def _capture_and_check(self, key: _Key, inputs: Inputs, forward: Callable[[], Tensor], staging: Staging) -> Tensor:
        size = key[0]
        # A fault during a check is blamed on the graph, so the steps before this one must have ended.
        self._wait_for_device(staging)
        self._findings.checking(size.path)
        replayed, tokens = None, inputs.tokens
        failed = not self._capture(key, forward)
        if not self._vote(self._output.new_full([], failed), staging)[1]:
            # So that a replay which writes nothing cannot pass.
            self._output.fill_(torch.inf)
            with _storing_no_states(inputs):
                replayed = self._replay(key)[:tokens].float().nan_to_num()
        # Last, so that the step's keys, values and states are right whatever the graph wrote.
        eager = forward()
        if replayed is not None:
            expected = eager[:tokens].float().nan_to_num()
            agrees = (replayed - expected).norm(dim=1) <= self._tolerance * expected.norm(dim=1)
            here, anywhere = self._vote(~agrees.all(), staging)
            if here:
                self._findings.failed(size.path, f"a replay of {size.tokens} tokens differs from its eager run")
        if replayed is None or anywhere:
            self.destroy(size.path)
        else:
            self._findings.proven(self._name(key))
        self._findings.checking("")
        return eager

    def _name(self, key: _Key) -> str:
        """A check proves a size for any set of weights, but only for the kernels and collectives that it ran."""
        size, variant = key
        return f"{size}{':adapters' * variant.has_adapters}{self._group.variant}"

    def _vote(self, objects: Tensor, staging: Staging) -> tuple[bool, bool]:
        """Whether this rank objects, and whether any does. Waits for the device."""
        own = objects.float().view(1, 1)
        votes = staging.download(torch.cat([own, self._group.all_reduce(own.clone())]))
        self._wait_for_device(staging)
        return bool(votes[0]), bool(votes[1])

    def _wait_for_device(self, staging: Staging) -> None:
        wait_for_device(staging, self._group)

    def _replay(self, key: _Key) -> Tensor:
        self._group.replay(self._graphs[key].replay)
        return self._output[: key[0].tokens]

    def _capture(self, key: _Key, forward: Callable[[], Tensor]) -> bool:
        size = key[0]
        try:
            self._record(key, forward)
        except (GroupAbortedError, PeerLostError):
            raise
        except Exception as error:
            # If the device itself is broken, its next use says so.
            self._findings.failed(size.path, f"a step of {size.tokens} tokens cannot be captured: {explain(error)}")
            return False
        log.debug("Captured a CUDA graph", **size._asdict())
        return True

    def _record(self, key: _Key, forward: Callable[[], Tensor]) -> None:
        # torch.cuda.graph would wait for the device, and empty the allocator's cache.
        graph = self._graphs[key] = torch.cuda.CUDAGraph()
        with contextlib.ExitStack() as cleanup:
            if gc.isenabled():
                # A destructor that called CUDA would spoil the capture.
                gc.disable()
                cleanup.callback(gc.enable)
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                self._output[: key[0].tokens].copy_(forward())
            except BaseException:
                # A stream that is left capturing can run nothing more.
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()


@contextlib.contextmanager
def _storing_no_states(inputs: Inputs) -> Iterator[None]:
    """A sequence may store over its source, so a step that ran twice with its stores would advance that state twice."""
    if not inputs.states:
        yield
        return
    stores = inputs.states.stores.clone()
    inputs.states.stores.fill_(-1)
    yield
    inputs.states.stores.copy_(stores)
