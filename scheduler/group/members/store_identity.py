"""Which replicas may use each other's pages in the KV store."""

import json
from collections.abc import Sequence

from phalanx import __version__
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.group.members.shard_view import ShardView


def store_identity(members: Sequence[ShardView]) -> bytes:
    """Names all that the layout and the bits of a loaded group's pages depend on, apart from the prefix key.

    That key has the tokens, the weights and the adapter.

    A group with exact arithmetic leaves out its size. Any other says that it is not exact, so that a replica which
    promises the same bits never takes its pages.
    """
    wanted, statuses = members[0].slice, [member.beat.worker for member in members]
    first = statuses[0]
    is_native = wanted.deterministic if wanted.gpu else not wanted.reference_kernels
    is_exact = is_native and not any(each.uses_transformers or each.has_inexact_fallback for each in statuses)
    identity = {
        "phalanx": __version__,
        "libraries": sorted({_libraries(each.machine, bool(wanted.gpu)) for each in statuses}),
        "types": [wanted.dtype, wanted.quantization, wanted.fp8_cache],
        "model": [wanted.config_json, wanted.image_settings, first.uses_transformers],
        "kernels": [wanted.instruction_set, wanted.reference_kernels, sorted(wanted.fallbacks)],
        "gpus": sorted({each.beat.worker.machine.gpu_names.get(each.slice.gpu, "") for each in members}),
        "is_exact": is_exact,
        # One rank sums each number whole, as ranks that gather do.
        "ranks": len(members) if is_exact and not wanted.gathers else 1,
        "pages": [first.mirror.page_bytes, first.mirror.state_page_bytes],
        "groups": [(group.window, group.shape) for group in first.cache_groups],
        # Layers of several shapes are put into groups by the longest context.
        "positions": wanted.max_model_len if any(group.shape for group in first.cache_groups) else 0,
    }
    return json.dumps(identity).encode()


def _libraries(machine: pb.Machine, on_gpu: bool) -> str:
    """The C++ kernels do their own arithmetic, but NumPy makes RoPE's tables, and torch runs image towers."""
    if on_gpu:
        return json.dumps(dict(machine.versions), sort_keys=True)
    return " ".join(machine.versions.get(name, "").partition("+")[0] for name in ("torch", "numpy"))
