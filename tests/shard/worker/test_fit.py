"""A worker refuses a model that cannot fit before it looks for the weights."""

import json

import pytest

from phalanx.errors import ConfigError
from phalanx.protos import shard_pb2 as pb
from phalanx.shard import models
from phalanx.shard.reporter import Reporter
from phalanx.shard.worker import memory
from phalanx.shard.worker.rank import Rank

GIB = 1 << 30
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
"""Its weights take 14.96 GiB."""


def new_load(**fields):
    wanted = pb.Slice(config_json=json.dumps(LLAMA_8B), dtype="bfloat16", size=1, max_model_len=64)
    wanted.MergeFrom(pb.Slice(**fields))
    return pb.Load(slice=wanted, gpu_memory_utilization=0.9, local_ranks=wanted.size)


def check(load, gpu_gib):
    machine = pb.Machine(gpu_memory_bytes={"a": int(gpu_gib * GIB)})
    memory.check_fit(load, models.describe(load.slice.config_json), machine)


def test_a_gpu_refuses_only_weights_that_exceed_its_share():
    with pytest.raises(memory.NoRoomError, match=r"rank 0 would take 14.96 GiB.* is 14.40 GiB. Raise --tensor-par"):
        check(new_load(gpu="a"), 16)
    check(new_load(gpu="a"), 16.7)
    check(new_load(gpu="a", size=2), 9)
    check(new_load(gpu="a", quantization="int8"), 10)
    (with_fixed_cache := new_load(gpu="a")).kv_cache_bytes = GIB
    check(with_fixed_cache, 16)


def test_neither_a_recovery_nor_a_model_that_plainly_fits_is_measured(monkeypatch):
    monkeypatch.setattr(memory, "Sizer", lambda *_: pytest.fail("measured"))
    check(new_load(gpu="a"), 80)
    (again := new_load(gpu="a")).identity.weights_id = "known"
    check(again, 1)


@pytest.mark.parametrize(
    ("total_gib", "free_gib", "complaint"),
    [
        (14, 13, "does not fit.*share of the machine's memory is 7.00"),
        (64, 6, "does not fit.*free memory is 6.00"),
        # The other rank has loaded already.
        (16, 8, "has no model"),
    ],
)
def test_cpu_ranks_share_the_machine_and_refuse_before_any_file(tmp_path, monkeypatch, total_gib, free_gib, complaint):
    monkeypatch.setattr(memory, "total_memory", lambda: total_gib * GIB)
    monkeypatch.setattr(Reporter, "send_status", lambda self: None)
    monkeypatch.setattr(memory, "available_memory", lambda: free_gib * GIB)
    load = new_load(size=2, model=str(tmp_path), folder=str(tmp_path), load_format="auto", threads=1)
    with pytest.raises(ConfigError, match=complaint):
        Rank(Reporter(None)).load(pb.Epoch(), load)
