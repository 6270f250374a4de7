"""What this machine could do at best."""

import functools
import json
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple


class Limits(NamedTuple):
    gb_per_s: float
    gflop_per_s: float

    def seconds(self, folder: Path, requests: int, input_len: int, output_len: int) -> float:
        """For a Llama in 16 bits, if each step were bound only by reading its weights and cache, or by arithmetic."""
        config = json.loads((folder / "config.json").read_text())
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        body = layers * hidden * (2 * hidden + 2 * kv_width + 3 * config["intermediate_size"])
        head = hidden * config["vocab_size"]

        def step_s(tokens: int, mean_context: float) -> float:
            flop = 2 * requests * (tokens * (body + 2 * layers * hidden * mean_context) + head)
            size = 2 * (body + head + requests * 2 * layers * kv_width * mean_context)
            return max(flop / self.gflop_per_s, size / self.gb_per_s) / 1e9

        return step_s(input_len, input_len / 2) + (output_len - 1) * step_s(1, input_len + output_len / 2)


def has_bfloat16_dots() -> bool:
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def measure_limits() -> Limits:
    return Limits(*map(float, subprocess.check_output([Path(_build().name, "limits")]).split()))


@functools.cache
def _build() -> tempfile.TemporaryDirectory[str]:
    """The folder of the program, which is removed at exit."""
    folder = tempfile.TemporaryDirectory()
    source, program = Path(__file__).with_suffix(".cpp"), Path(folder.name, "limits")
    subprocess.run(["g++", "-O3", "-march=native", "-fopenmp", source, "-o", program], check=True)
    return folder
