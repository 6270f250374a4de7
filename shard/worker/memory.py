"""How much of a device's memory is left for the KV cache, and for recurrent states, which share its budget."""

import contextlib
import ctypes
import gc
import sys
import time
from collections.abc import Iterator, Sequence

import torch

from phalanx.errors import ConfigError, first_line
from phalanx.host.logs import log
from phalanx.host.resources import available_memory, total_memory
from phalanx.kernels.cuda.peers import INBOX_BYTES
from phalanx.kernels.reference import KEYS_AT_ONCE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.device.devices import ShortageError, is_out_of_memory
from phalanx.shard.models.architecture import Architecture, PredictionHeadSpec
from phalanx.shard.runner.drafting.draft_model import describe_draft_model, drafter_slice, has_draft_model
from phalanx.shard.runner.drafting.passes import draft_sizes
from phalanx.shard.runner.graph_sizes import Size, graph_sizes
from phalanx.shard.runner.inputs import SPARE_BLOCKS
from phalanx.shard.runner.runner import Runner
from phalanx.shard.runner.warmup import StandInGroup, largest_step, trial_step
from phalanx.shard.sizing.footprint import Footprint, Sizer

_CPU_CACHE_BYTES = 4 << 30
# The profiling pass cannot see this memory, because it is allocated later and outside torch.
_NCCL_BYTES = 1 << 30
_BYTES_PER_GRAPH = 32 << 20
_LONG_CONTEXT = 4 * KEYS_AT_ONCE
"""Attention's safe path takes more memory for a long context than for many short ones, up to a few of its pieces."""
_POLL_S, _LONGEST_WAIT_S = 0.05, 20
_SLACK_BYTES = 256 << 20
"""CUDA contexts differ a little in size."""
_NEIGHBOURS_WAIT_S = 2
_CONTEXT_BYTES = 512 << 20
"""About what a CUDA context takes of a GPU."""
_CERTAIN_SHARE = 0.95
"""A quantisation config may not list all that is quantised, so only this share of its forecast is held against it."""
_STAGING_SHARE = 1.1
"""A second set needs room for its weights, and for the matrices that are being packed."""


class NoRoomError(ShortageError):
    """The weights of a slice would not fit."""


@contextlib.contextmanager
def explaining_shortage(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, ConfigError) or not is_out_of_memory(error):
            raise
        headline = ". ".join(first_line(error).split(". ")[:3]).rstrip(".")
        raise ShortageError(f"There is not enough memory for {what} ({headline}); {remedy}.") from error


def release(device: torch.device) -> None:
    """Frees an old epoch's graphs and a dropped slice's chunks, which cannot be done in the middle of a capture."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        # Without the driver's bindings there are no chunks.
        with contextlib.suppress(ImportError):
            from phalanx.shard.held.gpu_chunks import unmap_dropped

            unmap_dropped()


def give_back() -> None:
    """Returns to the system, and to a GPU's driver, all the memory that this process no longer uses."""
    gc.collect()
    if torch.cuda.is_initialized():
        release(torch.device("cuda"))
    getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: 0)(0)


def fits_second_set(runner: Runner, load: pb.Load) -> bool:
    """On a GPU, the set goes into the memory that --gpu-memory-utilization leaves, beside its own graphs."""
    needed = _STAGING_SHARE * runner.weight_bytes
    if runner.ops.device.type != "cuda":
        return needed <= available_memory() // max(load.local_ranks, 1)
    graphs = _graph_bytes(runner.slice, runner.graph_sizes + runner.draft_sizes)
    return bool(needed + graphs <= torch.cuda.mem_get_info(runner.ops.device)[0])


def wait_for_release(device: torch.device, wanted_bytes: int, held_bytes: int = 0) -> int:
    """A dead worker's memory can come back some time after its exit. Returns what is free on a GPU in the end.

    `held_bytes` are the rank's held weights. They never come back, and count as free, as they were before any load.
    """
    if device.type != "cuda":
        return 0
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while (free := torch.cuda.mem_get_info(device)[0] + held_bytes) < wanted_bytes - _SLACK_BYTES:
        if time.monotonic() > deadline:
            sizes = {"free_gib": round(free / 2**30, 2), "free_before_gib": round(wanted_bytes / 2**30, 2)}
            log.warning(f"The GPU's memory did not come back within {_LONGEST_WAIT_S} s; loading anyway", **sizes)
            break
        time.sleep(_POLL_S)
    return free


def check_fit(load: pb.Load, model: Architecture, machine: pb.Machine, with_optional_head: bool = False) -> None:
    """Refuses a first load whose weights cannot fit, from the config alone, and so before any download.

    A later load has `check_room`, which knows the real size. Steps and the cache are left to the load, which measures.
    """
    wanted = load.slice
    if load.identity.weights_id or wanted.fallbacks:
        return
    if wanted.drafter.is_optional and not with_optional_head:
        (wanted := pb.Slice()).CopyFrom(load.slice)
        wanted.ClearField("drafter")
    room, place = _room_for_weights(load, machine)
    # Measuring takes a second or two, which would double the start of a small model.
    draft_bytes = _generous_bytes(describe_draft_model(wanted), wanted) if has_draft_model(wanted) else 0
    if _generous_bytes(model, wanted) + draft_bytes <= room:
        return
    needed = Sizer(model, wanted).measure(wanted.rank, wanted.size).loaded_bytes
    certain = needed * (_CERTAIN_SHARE if "quantization_config" in wanted.config_json else 1)
    if certain <= room:
        return
    # This process may still hold another scheduler's slice.
    gc.collect()
    if certain > _room_for_weights(load, machine)[0]:
        remedy = "Raise --tensor-parallel-size" if wanted.gpu else "Give it more memory, or shards on more machines"
        raise NoRoomError(
            f"The model does not fit: the weights of rank {wanted.rank} would take {needed / 2**30:,.2f} GiB, and "
            f"{place} is {room / 2**30:,.2f} GiB. {remedy}, or use a quantised model; `phalanx plan` shows what fits."
        )


def _room_for_weights(load: pb.Load, machine: pb.Machine) -> tuple[int, str]:
    if not load.slice.gpu:
        # Free memory is not divided, because a worker that replaces another finds its neighbours loaded.
        share = total_memory() // max(load.local_ranks, 1)
        return min((share, "its share of the machine's memory"), (available_memory(), "the machine's free memory"))
    total = machine.gpu_memory_bytes[load.slice.gpu]
    if load.kv_cache_bytes:
        return total, "its GPU's memory"
    return int(total * load.gpu_memory_utilization), "the share of its GPU that --gpu-memory-utilization allows"


def _generous_bytes(model: Architecture, wanted: pb.Slice) -> int:
    """More than a rank holds of any usual model. It only decides whether a slice is worth measuring."""
    hidden, values = model.hidden_size, 2 * model.embedding_rows * model.hidden_size
    head = model.head.layers if wanted.drafter.is_head and isinstance(model.head, PredictionHeadSpec) else ()
    for layer in (*model.layers, *head):
        mlp = layer.mlp
        neurons = mlp.width * getattr(mlp, "count", 1) + getattr(mlp, "shared_width", 0) if mlp else 4 * hidden
        values += hidden * (3 * neurons + 6 * hidden * bool(layer.mixer))
    # Such models have weights that their layers' specs do not show.
    factor = 12 if model.foreign_config or model.extension else 3 if wanted.image_settings else 1.25
    return int(factor * values * getattr(torch, wanted.dtype).itemsize / (1 if model.encoder else wanted.size))


def check_room(device: torch.device, load: pb.Load) -> None:
    """Refuses a slice of a new size that cannot fit. On the CPU, reading it would make the OS kill some process."""
    if not load.weight_bytes:
        return
    if device.type == "cuda":
        room = int(torch.cuda.mem_get_info(device)[1] * load.gpu_memory_utilization)
    else:
        # The other ranks on this machine are dropping their old slices at this moment.
        deadline = time.monotonic() + (0 if load.ahead else _NEIGHBOURS_WAIT_S)
        while (room := available_memory() // load.local_ranks) < load.weight_bytes and time.monotonic() < deadline:
            time.sleep(_POLL_S)
    if room < load.weight_bytes:
        raise NoRoomError(f"Its weights would take {load.weight_bytes / 2**30:.2f} GiB, and it has {room / 2**30:.2f}.")


def cache_bytes(runner: Runner, load: pb.Load) -> int:
    if load.kv_cache_bytes:
        return load.kv_cache_bytes
    if runner.ops.device.type == "cuda":
        return gpu_cache_bytes(runner, load.gpu_memory_utilization)
    states = runner.slice.max_num_seqs * runner.state_bytes
    unfilled = runner.lane_bytes + runner.adapter_bytes
    return cpu_cache_bytes(runner.decoder.cache_plan.block_bytes, max(load.local_ranks, 1), states, unfilled)


def bytes_lost_to_head(runner: Runner, load: pb.Load, cache: int) -> int:
    """What a cache of that size would grow by without the runner's optional prediction head."""
    if load.kv_cache_bytes or not (weights := runner.optional_head_bytes):
        return 0
    if load.slice.gpu:
        return weights + runner.lane_bytes
    usual = usual_cpu_cache_bytes(max(load.local_ranks, 1), runner.slice.max_num_seqs * runner.state_bytes)
    return min(weights // 2 + min(runner.lane_bytes, cache), usual - cache)


def mirror_bytes(device: torch.device, load: pb.Load, cache: int) -> int:
    """A third of the host's memory that the caches leave, so that two servers on one machine both fit."""
    caches = 0 if device.type == "cuda" else cache * max(load.local_ranks, 1)
    return max(available_memory() - caches, 0) // 3


def spare_bytes(device: torch.device, load: pb.Load, cache: int, mirrored: int = 0, held_bytes: int = 0) -> int:
    """What a cache of that size could grow by, if it had to match that of the rank's first holder.

    The bytes that are `mirrored` count as free, because they were when the first cache was sized. `held_bytes` are
    the weights that lie outside torch's allocator.
    """
    if load.kv_cache_bytes:
        return 0
    if device.type != "cuda":
        return max((available_memory() + mirrored) // max(load.local_ranks, 1) - cache, 0)
    free, total = torch.cuda.mem_get_info(device)
    return max(free + torch.cuda.memory_reserved(device) + held_bytes - int(total * load.gpu_memory_utilization), 0)


def cpu_cache_bytes(block_bytes: int, local_ranks: int, states: int = 0, unfilled: int = 0) -> int:
    """A rank's share of half of what the weights leave. Steps, the scheduler and standbys need the other half.

    The usual cap is meant for keys and values alone, so it is raised by the bytes of this rank's `states`. A drafter's
    lanes and adapters' slots are `unfilled` as yet. They come out of the same share, up to half of it.

    A rank that finishes loading early sees memory that its neighbours are about to take. That is safe, because the
    group takes the smallest answer, the last rank sees all the weights, and no cache is made until it has answered.
    """
    left = available_memory()
    room = left // 2 // local_ranks
    if (share := min(usual_cpu_cache_bytes(local_ranks, states), room - min(unfilled, room // 2))) < block_bytes:
        raise ShortageError(
            f"There is no room for a KV cache: the weights leave {left / 2**20:,.0f} MiB of the machine's or the "
            "container's memory; give it more, or use --quantization int8."
        )
    return share


def usual_cpu_cache_bytes(local_ranks: int, states: int) -> int:
    """What a rank takes on a machine with memory to spare."""
    return _CPU_CACHE_BYTES // local_ranks + states


def _reserve_bytes(limits: pb.Slice, sizes: Sequence[Size]) -> int:
    return (_NCCL_BYTES + INBOX_BYTES) * (limits.size > 1) + _graph_bytes(limits, sizes)


def _graph_bytes(limits: pb.Slice, sizes: Sequence[Size]) -> int:
    """Graphs of as many tokens reuse each other's memory. Steps with adapters have graphs of their own."""
    return _BYTES_PER_GRAPH * len({(size.path, size.tokens) for size in sizes}) * (2 if limits.lora.slots else 1)


def _usual_graph_sizes(footprint: Footprint, wanted: pb.Slice, is_replayable: bool) -> list[Size]:
    has_graphs = not (wanted.enforce_eager or wanted.reference_kernels)
    sizes = graph_sizes(wanted, True) if has_graphs and is_replayable else []
    return sizes + (draft_sizes(drafter_slice(wanted), True) if has_graphs and footprint.lane_bytes else [])


def forecast_step_bytes(footprint: Footprint, wanted: pb.Slice, is_replayable: bool) -> int:
    """Stands in for the profile of `gpu_cache_bytes`: the largest step, with graphs and NCCL's buffers."""
    return footprint.step_bytes + _reserve_bytes(wanted, _usual_graph_sizes(footprint, wanted, is_replayable))


def forecast_second_set(footprint: Footprint, wanted: pb.Slice, is_replayable: bool, free: int) -> bool:
    """Stands in for `fits_second_set`. `free` is what weights, steps and the cache leave of a GPU."""
    graphs = _graph_bytes(wanted, _usual_graph_sizes(footprint, wanted, is_replayable))
    return _STAGING_SHARE * footprint.weight_bytes + graphs <= free - _CONTEXT_BYTES


def forecast_gpu_room(load: pb.Load, total: int) -> int:
    """What weights, steps and the cache may take together of an idle GPU."""
    return min(int(total * (1 if load.kv_cache_bytes else load.gpu_memory_utilization)), total - _CONTEXT_BYTES)


def gpu_cache_bytes(runner: Runner, utilization: float) -> int:
    """Runs the largest step and a long context, and gives the cache what they leave of our share of the GPU."""
    device, limits = runner.ops.device, runner.slice
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    smaller = ", or take smaller images with --mm-processor-kwargs" if runner.images else ""
    with explaining_shortage("the largest step", f"lower --max-num-batched-tokens or --max-num-seqs{smaller}"):
        runner.join(StandInGroup(limits.rank, limits.size, runner.ops.deterministic), num_blocks=1)
        step = largest_step(limits)
        if runner.images:
            runner.images.fill_for_profile()
            runner.images.illustrate_for_profile(step)
        runner.run_trial(step)
        context = min(limits.max_model_len, _LONG_CONTEXT)
        runner.run_trial(trial_step([min(limits.max_num_batched_tokens, context)], [context]))
        runner.run_draft_trial(sys.maxsize)
        runner.leave()
    # Held weights lie outside torch's allocator.
    peak = torch.cuda.max_memory_reserved(device) + runner.ops.held_bytes
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved(device) + runner.ops.held_bytes
    free, total = torch.cuda.mem_get_info(device)
    reserve = _reserve_bytes(limits, runner.graph_sizes + runner.draft_sizes)
    share = int(total * utilization)
    left = min(share, free + held) - peak - reserve
    sizes = {"weights": held, "step": peak - held, "reserve": reserve, "kv_cache": left}
    log.info("Profiled the GPU's memory", **{f"{name}_gib": round(size / 2**30, 2) for name, size in sizes.items()})
    if left < (SPARE_BLOCKS + 1) * runner.decoder.cache_plan.block_bytes:
        first = "raise --gpu-memory-utilization" if share < free + held else "stop what else uses the GPU"
        first += ", free the drafter's memory with --no-speculation" if runner.proposer else ""
        raise ShortageError(
            f"There is no room for a KV cache on {device}: the weights take {held / 2**30:.1f} GiB and a step "
            f"{(peak - held + reserve) / 2**30:.1f}, of the {min(share, free + held) / 2**30:.1f} available; {first}, "
            "raise --tensor-parallel-size, or lower --max-num-batched-tokens or --max-num-seqs."
        )
    return left - SPARE_BLOCKS * runner.decoder.cache_plan.block_bytes
