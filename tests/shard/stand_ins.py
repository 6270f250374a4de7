"""What a runner needs of a GPU, on a machine with none."""

import struct
from array import array
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard import models
from phalanx.shard.device.self_check import check_kernels
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.runner.loaded_weights import LoadedWeights
from phalanx.shard.runner.runner import Runner
from phalanx.shard.weights.checkpoint import Checkpoint


class GraphSafeOps(ReferenceOps):
    graph_safe = graph_safe_prefill = True


def packed(*values, kind="i"):
    return array(kind, values).tobytes()


def new_runner(folder, ops, specimens=None, **limits):
    defaults = {"size": 1, "max_model_len": 64, "max_num_batched_tokens": 32, "max_num_seqs": 6, "vocab_size": 257}
    wanted = pb.Slice(**defaults | limits, config_json=(folder / "config.json").read_text())
    checkpoint = Checkpoint([folder / "model.safetensors"], lambda done, total: None)
    model = models.describe(wanted.config_json, wanted.model_impl, pools=bool(wanted.pooling_json))
    weights = LoadedWeights(wanted, model, checkpoint, ops, specimens)
    if wanted.drafter.folder:
        weights.load_draft_model(Checkpoint([Path(wanted.drafter.folder, "model.safetensors")], lambda *_: None))
    return Runner(wanted, model, weights, ops)


def self_check(folder, ops, **limits):
    """The runner, and the paths that fail."""
    runner = new_runner(folder, ops, specimens := Specimens(), **limits)
    subject = runner.decoder.subject(specimens, runner.slice.vocab_size)
    return runner, ops.unbuilt or check_kernels(ops, subject, lambda _: None)


def greedy_step(token_ids, context_lens, tables, sampled=None, groups=1, **fields):
    """Each list has an entry for each sequence. Block b stands for b * groups + g in cache group g."""
    sampled = range(len(tables)) if sampled is None else sampled
    zeros = packed(*[0] * len(sampled))
    used = [table[: -(-length // BLOCK_SIZE)] for table, length in zip(tables, context_lens, strict=True)]
    return pb.StepRequest(
        token_ids=packed(*(token for tokens in token_ids for token in tokens)),
        query_lens=packed(*map(len, token_ids)),
        context_lens=packed(*context_lens),
        block_tables=packed(*(block * groups + g for table in used for block in table for g in range(groups))),
        sampled=packed(*sampled),
        **dict.fromkeys(("temperatures", "top_ks", "top_ps", "min_ps", "logprobs"), zeros) | fields,
        seeds=2 * zeros,
    )


def stand_in_for_graphs(monkeypatch):
    """Like a real graph, this one computes nothing in a capture, and replays with the arguments that it saw then.

    Returns a list of all that graphs are asked to do.
    """
    history, capturing, forward = [], [], Decoder.forward

    class Graph(TorchFunctionMode):
        def __init__(self):
            super().__init__()
            self.calls = []

        def __torch_function__(self, function, types, arguments=(), options=None):
            if function is torch.Tensor.copy_:
                return self.calls.append(lambda: function(*arguments))
            return function(*arguments, **options or {})

        def capture_begin(self, pool, capture_error_mode):
            assert pool.users != 0, "torch asserts when a pool is used after its last graph has gone"
            self.pool, pool.users = pool, (pool.users or 0) + 1
            history.append("begin")
            capturing.append(self.__enter__())

        def capture_end(self):
            history.append("end")
            capturing.pop().__exit__(None, None, None)

        def replay(self):
            history.append("replay")
            for call in self.calls:
                call()

        def reset(self):
            history.append("reset")
            self.calls = None
            # A capture that failed to begin took no pool.
            if hasattr(self, "pool"):
                self.pool.users -= 1

    def recorded_forward(decoder, token_ids, context, rows=None):
        if not capturing:
            return forward(decoder, token_ids, context, rows)
        assert rows is None, "a graph must not depend on which rows are sampled"
        context.group.check()
        output = torch.empty(len(token_ids), decoder.model.hidden_size, dtype=decoder.ops.activation_dtype)
        capturing[0].calls.append(lambda: output.copy_(forward(decoder, token_ids, context)))
        return output

    monkeypatch.setattr(Decoder, "forward", recorded_forward)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: SimpleNamespace(users=None))
    return history


def penalties_of(*entries):
    """Each is a sample, its kept place, its prompt's length and its tokens. Presence costs 0.5, and each use 0.25."""
    return pb.Penalties(
        rows=b"".join(packed(sample, kept, len(tokens), prompt_len) for sample, kept, prompt_len, tokens in entries),
        settings=struct.pack("<3f", 2, 0.5, 0.25) * len(entries),
        token_ids=b"".join(packed(*tokens) for *_, tokens in entries),
    )
