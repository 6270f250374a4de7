"""Runs a checkpoint's prediction head alone on one sequence, with a thread for each rank."""

import json
from concurrent.futures import ThreadPoolExecutor

import torch

from phalanx.kernels.cpu.ops import CpuOps
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard import models
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.collectives import new_group
from phalanx.shard.device.staging import Staging
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.runner.inputs import SPARE_BLOCKS, InputBuffer
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.quantization.scheme import read_scheme
from tests.shard.stand_ins import greedy_step

MAX_LEN = 64
_BLOCKS = MAX_LEN // BLOCK_SIZE


def open_checkpoint(folder):
    return Checkpoint([folder / "model.safetensors"], lambda done, total: None)


def load(folder, rank=0, size=1, checkpoint=None, ops=None, quantization="", **options):
    text = (folder / "config.json").read_text()
    options = {"scheme": read_scheme(json.loads(text), quantization), "gathers": True, "with_head": True} | options
    checkpoint, ops = checkpoint or open_checkpoint(folder), ops or CpuOps(torch.float32, 1)
    return Decoder(models.describe(text), checkpoint, ops, rank, size, MAX_LEN, **options)


def head_logits(decoders, token_ids, hidden, chunks, follows=0):
    """The logits of each token. The first `follows` chunks only fill the cache, and so give none."""
    size, ops = len(decoders), [decoder.ops for decoder in decoders]
    transport = pb.TRANSPORT_SHARED_BUFFER if size > 1 else pb.TRANSPORT_NONE
    groups = [new_group(transport, ops[rank], rank, ["127.0.0.1:1"] * size) for rank in range(size)]
    rendezvous = groups[0].open()

    def run(decoder, group):
        try:
            group.join(rendezvous)
            return list(_run(decoder, group, token_ids, hidden, chunks, follows))
        except BaseException:
            for each in groups:
                each.abort()
            raise

    try:
        with ThreadPoolExecutor(size) as threads:
            first, *_ = threads.map(run, decoders, groups)
        return torch.cat(first).float().cpu()
    finally:
        for group in groups:
            group.abort()
            group.close()


def _run(decoder, group, token_ids, hidden, chunks, follows):
    head, ops, start = decoder.head, decoder.ops, 0
    assert head, decoder.head_problem
    wanted = pb.Slice(max_model_len=MAX_LEN, max_num_batched_tokens=MAX_LEN, max_num_seqs=1, vocab_size=257)
    cache = CacheStore(head.cache_plan, ops, _BLOCKS + SPARE_BLOCKS)
    buffer = InputBuffer(wanted, _BLOCKS, ops.device, head.rope, 0, 1, None)
    none = torch.zeros(0, dtype=torch.int32, device=ops.device)
    for index, count in enumerate(chunks):
        step = greedy_step([token_ids[start : start + count]], [start + count], [[2, 0, 3, 1]])
        inputs = buffer.fill(step, none, Staging(ops.device), None)
        given = hidden[start : start + count].to(ops.device, ops.activation_dtype, copy=True)
        before, start = given.clone(), start + count
        rows = none if index < follows else inputs.sampled_rows if count == 1 else None
        states = head.forward(inputs.token_ids, given, StepContext(ops, group, cache, inputs.layouts), rows)
        logits = head.logits(states, group)
        assert torch.equal(given, before)
        if len(logits):
            yield logits.clone()
