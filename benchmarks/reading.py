"""How fast one core turns a quantised checkpoint's bytes into a rank's share of each expert, from the page cache.

    python -m benchmarks.reading [LAYOUT ...]

The experts have DeepSeek-V3's shapes. The time includes the digests, and leaves out a back end's packing.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from phalanx.kernels.reference import ReferenceOps
from phalanx.shard.models.slicer import Slicer
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.matrices import Matrices
from phalanx.shard.weights.quantization.scheme import Scheme

HIDDEN, WIDTH, EXPERTS, REPEATS = 7168, 2048, 3, 3
SCHEMES = {
    "fp8-blocks": Scheme("scaled", 8, 128, block_rows=128),
    "fp8": Scheme("scaled", 8, -1),
    "int4": Scheme("scaled", 4, 32),
    "mxfp4": Scheme("scaled", 4, 32),
    "nvfp4": Scheme("scaled", 4, -1),
}


def tensors_of(layout: str, rows: int, columns: int) -> dict[str, Tensor]:
    def filled(width: int) -> Tensor:
        return torch.full((rows, width), 100, dtype=torch.uint8)

    e4m3, one = torch.float8_e4m3fn, torch.tensor(1.0)
    match layout:
        case "fp8-blocks":
            return {"weight": filled(columns).view(e4m3), "weight_scale_inv": torch.ones(rows // 128, columns // 128)}
        case "fp8":
            return {"weight": filled(columns).view(e4m3), "weight_scale": one}
        case "int4":
            scales = filled(columns // 32).bfloat16()
            return {"weight_packed": filled(columns // 2).view(torch.int32), "weight_scale": scales}
        case "mxfp4":
            return {"blocks": filled(columns // 2).view(rows, -1, 16), "scales": filled(columns // 32)}
    return {"weight": filled(columns // 2), "weight_scale": filled(columns // 16).view(e4m3), "weight_scale_2": one}


def read_once(path: Path, scheme: Scheme, shards: int) -> float:
    """The seconds that rank 0 takes, when the ranks all-reduce."""
    checkpoint = Checkpoint([path], lambda done, total: None)
    matrices = Matrices(checkpoint, scheme, ReferenceOps(torch.device("cpu"), torch.bfloat16))
    slicer, start = Slicer(matrices, HIDDEN, 0, shards, gathers=False, transposed=False), time.perf_counter()
    with contextlib.closing(checkpoint.digests):
        for expert in range(EXPERTS):
            ours = matrices.order_inputs(f"{expert}.down", WIDTH)[: WIDTH // shards]
            slicer.by_rows([(f"{expert}.{name}", WIDTH, ours) for name in ("gate", "up")], False)
            slicer.by_columns(f"{expert}.down", WIDTH, ours, False)
    return time.perf_counter() - start


def main() -> None:
    torch.set_num_threads(1)
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    for layout in sys.argv[1:] or SCHEMES:
        with tempfile.TemporaryDirectory() as folder:
            tensors = {
                f"{expert}.{name}.{part}": values
                for expert in range(EXPERTS)
                for name, shape in shapes.items()
                for part, values in tensors_of(layout, *shape).items()
            }
            save_file(tensors, path := Path(folder, "model.safetensors"))
            for shards in (1, 8):
                seconds = statistics.median(read_once(path, SCHEMES[layout], shards) for _ in range(REPEATS))
                print(f"{layout}, 1 of {shards} shards: {path.stat().st_size / shards / seconds / 1e9:.2f} GB/s")


if __name__ == "__main__":
    main()
