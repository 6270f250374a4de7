"""How fast one core turns a checkpoint's bytes into a rank's packed share of each expert, from the page cache.

    python -m benchmarks.reading [LAYOUT ...]

The experts have DeepSeek-V3's shapes, and the time includes the digests. "GPU layout" is a GPU's packing, done on the
CPU. A real GPU does the shuffles of AWQ and GPTQ itself. Each figure is the best of a few loads.
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.ops import Ops
from phalanx.shard.models.slicer import Slicer
from phalanx.shard.sizing.counting import GpuPacking
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.matrices import Matrices
from phalanx.shard.weights.quantization.scheme import Scheme

HIDDEN, WIDTH, EXPERTS, REPEATS = 7168, 2048, 1, 5
SCHEMES = {
    "bfloat16": None,
    "fp8-blocks": Scheme("scaled", 8, 128, block_rows=128),
    "fp8": Scheme("scaled", 8, -1),
    "nvfp4": Scheme("scaled", 4, -1),
    "mxfp4": Scheme("scaled", 4, 32),
    "int4": Scheme("scaled", 4, 32),
    "awq": Scheme("awq", 4, 128),
    "gptq": Scheme("gptq", 4, 128),
}


def tensors_of(layout: str, rows: int, columns: int) -> dict[str, Tensor]:
    def filled(width: int, height: int = rows) -> Tensor:
        return torch.full((height, width), 100, dtype=torch.uint8)

    e4m3, one = torch.float8_e4m3fn, torch.tensor(1.0)
    match layout:
        case "bfloat16":
            return {"weight": filled(columns).bfloat16()}
        case "fp8-blocks":
            return {"weight": filled(columns).view(e4m3), "weight_scale_inv": torch.ones(rows // 128, columns // 128)}
        case "fp8":
            return {"weight": filled(columns).view(e4m3), "weight_scale": one}
        case "int4":
            scales = filled(columns // 32).bfloat16()
            return {"weight_packed": filled(columns // 2).view(torch.int32), "weight_scale": scales}
        case "mxfp4":
            return {"blocks": filled(columns // 2).view(rows, -1, 16), "scales": filled(columns // 32)}
        case "awq" | "gptq":
            codes = filled(rows // 2, columns) if layout == "awq" else filled(rows * 4, columns // 8)
            zeros, scales = filled(rows // 2, columns // 128), filled(rows, columns // 128).half()
            return {"qweight": codes.view(torch.int32), "qzeros": zeros.view(torch.int32), "scales": scales}
    return {"weight": filled(columns // 2), "weight_scale": filled(columns // 16).view(e4m3), "weight_scale_2": one}


def load_once(path: Path, scheme: Scheme | None, shards: int, ops: Ops) -> float:
    """The seconds that rank 0 takes, when the ranks all-reduce."""
    checkpoint = Checkpoint([path], lambda done, total: None)
    matrices = Matrices(checkpoint, scheme, ops)
    slicer, start = Slicer(matrices, HIDDEN, 0, shards, gathers=False, transposed=False), time.perf_counter()
    packed = []
    with contextlib.closing(checkpoint.digests):
        for expert in range(EXPERTS):
            ours = matrices.order_inputs(f"{expert}.down", WIDTH)[: WIDTH // shards]
            parts = [(f"{expert}.{name}", WIDTH, ours) for name in ("gate", "up")]
            packed.append(ops.pack_expert(*slicer.by_rows(parts, False)))
            packed.append(ops.pack_expert(*slicer.by_columns(f"{expert}.down", WIDTH, ours, False)))
    return time.perf_counter() - start


def main() -> None:
    torch.set_num_threads(1)
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    back_ends = {"CPU": CpuOps(torch.bfloat16, 1), "GPU layout": GpuPacking(torch.device("cpu"), torch.bfloat16)}
    for layout in sys.argv[1:] or SCHEMES:
        with tempfile.TemporaryDirectory() as folder:
            tensors = {
                f"{expert}.{name}.{part}": values
                for expert in range(EXPERTS)
                for name, shape in shapes.items()
                for part, values in tensors_of(layout, *shape).items()
            }
            save_file(tensors, path := Path(folder, "model.safetensors"))
            speeds = []
            for name, ops in back_ends.items():
                for shards in (1, 8):
                    seconds = min(load_once(path, SCHEMES[layout], shards, ops) for _ in range(REPEATS))
                    speeds.append(f"{name}, 1 of {shards}: {path.stat().st_size / shards / seconds / 1e9:.2f}")
            print(f"{layout}, GB/s. {'; '.join(speeds)}")


if __name__ == "__main__":
    main()
