from dataclasses import replace

import pytest

from phalanx.errors import ConfigError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import BatchConfig, Config
from phalanx.scheduler.group.members.shard_view import ShardView
from phalanx.scheduler.group.placement import limit_speculation, place, plan_loads, size_cache
from tests.simulation.world import MODEL, World


def _shard(gpus="", max_blocks=0, **machine):
    machine = {"host_id": "h", "cores": 8, "native_cpu_kernels": True, "gpu_bfloat16": True} | machine
    machine.setdefault("instruction_sets", ["avx512", "avx2", "portable"])
    status = pb.WorkerStatus(machine=pb.Machine(gpus=list(gpus), **machine), max_blocks=max_blocks)
    return ShardView(0, "host:1", beat=pb.ControlResponse(worker=status))


def _plan(members, model=MODEL, **flags):
    config = Config.of("fake", tensor_parallel_size=len(members), **flags)
    placement = place(config, model, members)
    return placement, plan_loads(config, model, placement, members)


def test_without_a_gpu_shards_quietly_share_their_machines_cores():
    placement, loads = _plan([_shard(), _shard(), _shard(host_id="other")])
    assert (placement.device, placement.warnings) == ("cpu", ())
    assert [(load.slice.threads, load.local_ranks) for load in loads] == [(4, 2), (4, 2), (8, 1)]


def test_two_shards_with_one_gpu_run_on_cpu_with_a_warning():
    placement, loads = _plan([_shard("a"), _shard("a")])
    assert [load.slice.gpu for load in loads] == ["", ""]
    assert "(shards: 2, GPUs: 1), so all run on CPU" in placement.warnings[0]


@pytest.mark.parametrize("gpus", ["", "a"])
def test_device_cuda_never_falls_back(gpus):
    with pytest.raises(ConfigError, match=f"shards: 2, GPUs: {len(gpus)}"):
        _plan([_shard(gpus), _shard(gpus)], device="cuda")


def test_device_cpu_leaves_gpus_alone():
    placement, loads = _plan([_shard("a")], device="cpu")
    assert (loads[0].slice.gpu, placement.warnings) == ("", ())


@pytest.mark.parametrize(("seen", "given"), [(["abc", "abc"], "ab"), (["b", "a"], "ba"), (["ab", "a"], "ba")])
def test_each_rank_gets_a_gpu_of_its_own(seen, given):
    placement, loads = _plan([_shard(gpus) for gpus in seen])
    assert (placement.device, [load.slice.gpu for load in loads]) == ("cuda", list(given))


@pytest.mark.parametrize(("seen", "after"), [(["abc"] * 3, ["a", "b"]), (["a", "b", "c"], ["a", "c"])])
def test_a_standby_takes_the_lost_ranks_gpu_if_it_sees_it(seen, after):
    world = World(standby=1)
    for host, gpus in zip(world.hosts, seen, strict=True):
        host.machine.gpus.extend(gpus)
    world.serve().run_for(1).hosts[1].inject("kill")
    world.run_until(lambda: world.reports).serve()
    members = world.lifecycle.roster.members
    assert [(member.index, member.gpu) for member in members] == list(zip((0, 2), after, strict=True))


def test_a_survivor_keeps_its_gpu_though_a_lower_rank_is_new():
    new, survivor = _shard("ab"), _shard("ab")
    survivor.gpu = "a"
    assert [load.slice.gpu for load in _plan([new, survivor])[1]] == ["b", "a"]


@pytest.mark.parametrize(
    ("has_bfloat16", "checkpoint", "flag", "dtype"),
    [
        (True, "bfloat16", "auto", "bfloat16"),
        (True, "float16", "auto", "float16"),
        (False, "bfloat16", "auto", "float16"),
        (True, "bfloat16", "half", "float16"),
    ],
)
def test_dtype(has_bfloat16, checkpoint, flag, dtype):
    members = [_shard("a"), _shard("b", gpu_bfloat16=has_bfloat16)]
    assert _plan(members, replace(MODEL, checkpoint_dtype=checkpoint), dtype=flag)[0].dtype == dtype


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3", "gemma3_text", "glm4"])
@pytest.mark.parametrize(("has_bfloat16", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_a_family_that_overflows_float16_never_gets_it(model_type, has_bfloat16, dtype):
    members = [_shard("a", gpu_bfloat16=has_bfloat16)]
    model = replace(MODEL, model_type=model_type, checkpoint_dtype="float16")
    assert _plan(members, model)[0].dtype == dtype
    for flag in ("half", "float16", *["bfloat16"] * (not has_bfloat16)):
        with pytest.raises(ConfigError, match=f"use --dtype {dtype}"):
            _plan(members, model, dtype=flag)


@pytest.mark.parametrize("cause", ["has_inexact_fallback", "uses_transformers", ""])
@pytest.mark.parametrize("flag", [None, True])
def test_speculation_turns_off_where_bits_depend_on_the_batch_unless_it_was_asked_for(cause, flag):
    placement, _ = _plan(members := [_shard(), _shard()], speculation=flag)
    members[1].beat.worker.MergeFrom(pb.WorkerStatus(**{cause: True} if cause else {}))
    limited = limit_speculation(BatchConfig(speculation=flag), placement, members)
    assert limited.limits.spare_tokens == (8 if flag or not cause else 0)


@pytest.mark.parametrize(
    ("members", "flags", "transport"),
    [
        ([_shard()], {}, pb.TRANSPORT_SHARED_BUFFER),
        ([_shard(), _shard()], {}, pb.TRANSPORT_SHARED_BUFFER),
        ([_shard(), _shard(namespace_id="other")], {}, pb.TRANSPORT_GLOO),
        ([_shard(), _shard(native_cpu_kernels=False)], {}, pb.TRANSPORT_GLOO),
        ([_shard()], {"kernels": "reference"}, pb.TRANSPORT_NONE),
        ([_shard("a")], {}, pb.TRANSPORT_NONE),
        ([_shard("a"), _shard("b")], {}, pb.TRANSPORT_NCCL),
    ],
)
def test_transport(members, flags, transport):
    assert {load.transport for load in _plan(members, **flags)[1]} == {transport}


@pytest.mark.parametrize(
    ("members", "flags", "message"),
    [
        ([_shard("a", gpu_bfloat16=False)], {"dtype": "bfloat16"}, "no bfloat16"),
        ([_shard()], {"max_model_len": 5000}, "this model takes 4,096"),
        ([_shard(versions={"torch": "2.11"}), _shard(versions={"torch": "2.12"})], {}, "versions of torch"),
    ],
)
def test_what_cannot_work_is_refused(members, flags, message):
    with pytest.raises(ConfigError, match=message):
        _plan(members, **flags)


def test_a_small_cache_shortens_the_default_context_but_not_one_that_was_asked_for():
    members = [_shard(max_blocks=500), _shard(max_blocks=10)]
    placement = size_cache(Config.of("fake"), _plan(members)[0], members)
    assert (placement.num_blocks, placement.max_model_len) == (10, 160)
    assert "limited to the 160 tokens" in placement.warnings[0]
    with pytest.raises(ConfigError, match=r"holds 160 tokens.*--kv-cache-memory-bytes"):
        size_cache(Config.of("fake", max_model_len=161), _plan(members, max_model_len=161)[0], members)


def _size_windowed_cache(max_blocks, **flags):
    """Two cache groups have a window of 64 tokens, so with steps of 32 tokens each needs at most 8 blocks."""
    members, flags = [_shard(max_blocks=max_blocks)], flags | {"max_num_batched_tokens": 32}
    members[0].beat.worker.cache_groups.extend(pb.CacheGroup(window=window) for window in (64, 64, 0))
    return size_cache(Config.of("fake", **flags), _plan(members, **flags)[0], members)


@pytest.mark.parametrize(("blocks", "tokens"), [(12, 4 * 16), (116, 100 * 16), (500, MODEL.max_positions)])
def test_sliding_windows_leave_the_rest_of_the_cache_to_the_full_layers(blocks, tokens):
    placement = _size_windowed_cache(blocks)
    assert (placement.num_blocks, placement.max_model_len) == (blocks, tokens)


def test_the_override_counts_blocks_of_all_layers():
    placement = _size_windowed_cache(500, num_gpu_blocks_override=20)
    assert (placement.num_blocks, placement.max_model_len) == (60, 44 * 16)


@pytest.mark.parametrize(
    ("gib", "flags", "limits"),
    [
        ((), {}, (512, 256, 2)),
        ((14.6, 14.6), {}, (2048, 128, 10)),
        ((79.1, 39.4), {}, (4096, 256, 10)),
        ((79.1, 139), {}, (8192, 512, 10)),
        ((79.1, 79.1), {"max_num_batched_tokens": 9, "max_num_seqs": 8, "abort_timeout_s": 7}, (9, 8, 7)),
    ],
)
def test_limits_suit_the_smallest_card(gib, flags, limits):
    sizes = {name: int(size * 2**30) for name, size in zip("ab", gib, strict=False)}
    placement, loads = _plan([_shard(sizes, gpu_memory_bytes=sizes | {"unused": 1})] * 2, **flags)
    assert placement.limits[:3] == limits
    assert {(x.slice.max_num_batched_tokens, x.slice.max_num_seqs, x.abort_timeout_s) for x in loads} == {limits}


@pytest.mark.parametrize(("gpus", "waited_s"), [("", 2), ("ab", 10)])
def test_a_rank_that_cannot_leave_has_its_devices_deadline(gpus, waited_s):
    world = World()
    for host in world.hosts:
        host.machine.gpus.extend(gpus)
    world.serve().hosts[0].service.worker.leave = lambda: (wait for wait in [99])
    world.hosts[1].inject("kill")
    world.run_until(lambda: world.reports)
    assert world.times("kill")[0] - world.times("fence")[0] == pytest.approx(waited_s, abs=0.3)


def test_only_the_first_group_checks_its_kernels_and_later_ones_wait_for_its_memory():
    members, config = [_shard("a", max_blocks=500), _shard("b", max_blocks=500)], Config.of("fake")
    placement, first = _plan(members)
    members[0].beat.worker.gpu_free_bytes, members[1].beat.worker.gpu_free_bytes = 70, 60
    later = plan_loads(config, MODEL, size_cache(config, placement, members), members)
    assert [(load.self_check, load.gpu_free_bytes) for load in first + later] == [(True, 0)] * 2 + [(False, 60)] * 2


def test_a_group_computes_with_the_fastest_instructions_that_all_its_shards_have():
    assert {load.slice.instruction_set for load in _plan([_shard(), _shard()])[1]} == {"avx512"}
    members = [_shard(), replace(_shard(instruction_sets=["avx2", "portable"]), address="old:1")]
    placement, loads = _plan(members, min_shards=1)
    assert {load.slice.instruction_set for load in loads} == {"avx2"}
    assert len(set(placement.arithmetic)) == 1
    assert placement.warnings == (
        "The group computes with avx2, the fastest that all its shards have, though host:1 has avx512",
    )


def test_a_pinned_arithmetic_is_used_or_refused_by_name():
    placement, (load,) = _plan([_shard()], cpu_arithmetic="avx2")
    assert (load.slice.instruction_set, placement.warnings) == ("avx2", ())
    with pytest.raises(ConfigError, match="--cpu-arithmetic is neon, and host:1 has avx512, avx2, portable"):
        _plan([_shard()], cpu_arithmetic="neon")


@pytest.mark.parametrize(
    ("gpus", "flags", "spare_tokens"),
    [
        ("", {}, 8),
        ("", {"speculation": False}, 0),
        ("", {"kernels": "reference"}, 0),
        ("a", {}, 0),
        ("a", {"deterministic": True}, 64),
        ("a", {"speculation": True}, 64),
        ("a", {"speculative_config": '{"method": "ngram"}'}, 64),
    ],
)
def test_speculation_is_on_by_default_only_where_it_changes_no_token(gpus, flags, spare_tokens):
    assert _plan([_shard(gpus)], **flags)[0].limits.spare_tokens == spare_tokens


@pytest.mark.parametrize(("flag", "is_fp8"), [("auto", False), ("float16", False), ("fp8", True), ("fp8_e4m3", True)])
def test_an_fp8_cache_comes_from_the_flag_and_never_from_the_checkpoint(flag, is_fp8):
    asks = '{"quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}'
    _, loads = _plan([_shard(), _shard()], replace(MODEL, config_json=asks), dtype="bfloat16", kv_cache_dtype=flag)
    assert [load.slice.fp8_cache for load in loads] == [is_fp8] * 2


def test_any_other_type_of_cache_is_refused_by_name():
    with pytest.raises(ConfigError, match="--kv-cache-dtype is 'fp8_e5m2'; choose"):
        _plan([_shard()], kv_cache_dtype="fp8_e5m2")
