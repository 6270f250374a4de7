"""Wrong CPU kernels and wrong graphs, for the self-check to find. As a module, a worker that has them."""

import os
import signal

from phalanx.shard.worker import worker

VARIABLE = "PLANTED"
"""The rank and the fault, as in "1 linear"."""

PATHS = {
    **{name: name for name in ("embed", "linear", "add_norm", "add_layer_norm", "norm_heads", "silu_gate", "gelu")},
    **{name: name for name in ("add", "take_rows", "sample", "attention", "replay")},
    **dict.fromkeys(("rope_store", "copy_out", "copy_in"), "attention"),
    "gate_into": "fusion",
    "largest_logits": "sample",
    "linear_int4": "quantized_linear",
    "linear_int8": "quantized_linear",
}
"""For each native kernel, the path that it is part of."""


def plant(replace, kernel, spoil=None):
    """Unless `spoil` says otherwise, a GELU follows the kernel. That is a native call too, so replays have it."""
    from phalanx.kernels.cpu.stream import Replay, Stream

    call = Stream.call

    def wrong(stream, name, *arguments, **options):
        call(stream, name, *arguments, **options)
        if name == kernel:
            out = arguments[0 if name in ("rope_store", "norm_heads") else -1]
            if spoil:
                spoil(out)
            elif name == "copy_out":
                out.neg_()
            elif name == "copy_in":
                call(stream, name, *arguments[:-1], -out)
            elif name == "largest_logits":
                call(stream, "gelu", out, 1, len(out), out)
            elif name == "sample":
                out.bitwise_xor_(1)
            else:
                call(stream, "gelu", out, *out.shape, out)

    replace(Stream, "call", wrong)
    if kernel == "replay":
        replace(Replay, "__call__", lambda replay: replay.output.zero_())


def _new_rank(reporter):
    import pytest
    import torch

    from phalanx.shard.collectives.gloo import GlooGroup
    from phalanx.shard.device import devices
    from phalanx.shard.worker.rank import Rank
    from tests.shard.stand_ins import GraphSafeOps, stand_in_for_graphs

    rank, fault = os.environ[VARIABLE].split()
    crash = lambda *_: signal.raise_signal(signal.SIGSEGV)  # noqa: E731
    if fault.startswith("graphs"):
        stand_in_for_graphs(pytest.MonkeyPatch())
        devices.open_ops = lambda *_: GraphSafeOps(torch.device("cpu"), torch.float32)
        GlooGroup.capturable = True
        torch.set_num_threads(1)

    class PlantedRank(Rank):
        is_planted = False

        def load(self, epoch, load):
            if load.slice.rank == int(rank) and not self.is_planted:
                self.is_planted = True
                if fault == "graphs-crash":
                    torch.cuda.CUDAGraph.replay = crash
                elif fault == "graphs-uncapturable":
                    torch.cuda.CUDAGraph.capture_begin = lambda *_, **__: 1 / 0
                elif fault == "graphs-wrong":
                    replay = torch.cuda.CUDAGraph.replay
                    # Its collectives still run, but its result is not copied out.
                    torch.cuda.CUDAGraph.replay = lambda graph: (graph.calls.pop(), replay(graph))
                elif fault != "graphs":
                    plant(setattr, fault.removesuffix("-crash"), crash if fault.endswith("-crash") else None)
            super().load(epoch, load)

    return PlantedRank(reporter)


if __name__ == "__main__":
    worker.main(_new_rank)
