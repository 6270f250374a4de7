"""What a server costs apart from its tokens."""

import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.comparison.engines import at_address, phalanx
from phalanx.bench.callers import openai_caller
from phalanx.bench.deployment import Server
from phalanx.bench.load import random_prompt, send

_IDLE_S = 8
_REQUESTS = 10_000


def cpu_seconds(server: Server) -> float:
    """From the kernel's own counts where it has them, since clock ticks are too coarse for this."""
    root = psutil.Process(server.pid)
    files = (f for p in (root, *root.children(recursive=True)) for f in Path(f"/proc/{p.pid}/task").glob("*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9 or sum(
        sum(process.cpu_times()[:2]) for process in (root, *root.children(recursive=True))
    )


async def measure_overheads(folder: Path, rounds: int) -> dict[str, float]:
    """On two shards."""
    imports, launches, prefixes, idles = [], [], [], []
    for _ in range(rounds):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)  # noqa: ASYNC221
        imports.append(time.perf_counter() - started)
        started = time.perf_counter()
        with phalanx(folder, 2) as server:
            engine = at_address(server.address("http"))
            (first,) = await engine(["Hello"], 1)
            launches.append(first.chunks_at[0] - started)
            prefix = random_prompt(random.Random(), 1024)
            new, repeated = [(await engine([prefix + ending], 1))[0] for ending in (" one", " two")]
            prefixes.append((new.chunks_at[0] - new.sent_at) / (repeated.chunks_at[0] - repeated.sent_at))
            before = cpu_seconds(server)
            time.sleep(_IDLE_S)  # noqa: ASYNC251
            idles.append((cpu_seconds(server) - before) / _IDLE_S)
    figures = {"import_torch_s": imports, "launch_s": launches, "prefix_speedup": prefixes, "idle_cores": idles}
    return {name: statistics.median(values) for name, values in figures.items()} | await _measure_resident(folder)


async def _measure_resident(folder: Path) -> dict[str, float]:
    """Of all processes, over short requests in batches of many shapes."""
    rng, resident = random.Random(0), []
    with phalanx(folder, 2) as server:
        processes = [root := psutil.Process(server.pid), *root.children(recursive=True)]
        async with openai_caller(server.address("http"), None, False, None) as call:
            for _ in range(10):
                prompts = [random_prompt(rng, rng.randint(1, 6)) for _ in range(_REQUESTS // 10)]
                if errors := {trace.error for trace in await send(call, prompts, 2, 32)} - {""}:
                    raise SystemExit(f"Requests failed: {errors}")
                resident.append(sum(process.memory_info().rss for process in processes) / 2**20)
    return {"early_mib": resident[1], "late_mib": resident[-1]}
