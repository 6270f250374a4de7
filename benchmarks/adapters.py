"""Compares a server's throughput with LoRA adapters and without.

python -m benchmarks.adapters
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from phalanx.bench.deployment import Deployment, Server
from phalanx.bench.faults.streams import Call, Streams
from phalanx.formats import hub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BASE = "base"
_ALL = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_KINDS = {"q_proj+v_proj": (8, ("q_proj", "v_proj")), "all-linear-8": (8, _ALL), "all-linear-16": (16, _ALL)}
"""The rank and the modules. The first has PEFT's defaults."""


def write_adapter(folder: Path, config: dict[str, int], rank: int, modules: Sequence[str], seed: int) -> None:
    """Random numbers in PEFT's format, for a model with Llama's layers."""
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    sizes = (hidden, queries), (hidden, keys), (hidden, keys), (queries, hidden), *[(hidden, wide)] * 2, (wide, hidden)
    draw, tensors = np.random.default_rng(seed), {}
    for layer in range(config["num_hidden_layers"]):
        for module in modules:
            (inputs, outputs), block = sizes[_ALL.index(module)], "self_attn" if module in _ALL[:4] else "mlp"
            for letter, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                name = f"base_model.model.model.layers.{layer}.{block}.{module}.lora_{letter}.weight"
                tensors[name] = (draw.random(shape, np.float32) - 0.5) / 20
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / hub.ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


def measure(server: Server, models: Sequence[str], prompt_tokens: int, lengths: Sequence[int]) -> tuple[float, float]:
    """Sends a new prompt to each of `models` at once. Returns tokens a second in all, and while all were decoding."""
    calls: list[Call] = [
        (random.choices(range(100, 10_000), k=prompt_tokens), {"model": model, "max_tokens": n, "ignore_eos": True})
        for model, n in zip(models, lengths, strict=True)
    ]
    started = time.time()
    with Streams(server, calls) as streams:
        if error := next((stream.error for stream in streams.finish() if stream.error), None):
            raise error
    times = [stream.times for stream in streams.all]
    first, last = max(own[0] for own in times), min(own[-1] for own in times)
    decoded = sum(first < moment <= last for own in times for moment in own)
    return sum(lengths) / (max(own[-1] for own in times) - started), decoded / max(last - first, 1e-9)


def describe(rates: Sequence[float], of_base: Sequence[float]) -> str:
    shares = sorted(rate / base for rate, base in zip(rates, of_base, strict=True))
    spread = f"{statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})"
    return f"{statistics.median(rates):7,.0f} tokens/s, {spread:<22}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", default=MODEL)
    for flag, default in (("adapters", 8), ("batch", 16), ("prompt-tokens", 32), ("output-tokens", 128), ("rounds", 6)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    options, flags = parser.parse_known_args()
    if not (config := hub.fetch(options.model, None, "config.json")):
        parser.error(f"{options.model} has no config.json.")
    names = {kind: [f"{kind}-{index}" for index in range(options.adapters)] for kind in _KINDS}
    with tempfile.TemporaryDirectory() as folder, Deployment() as deployment:
        flags += "--served-model-name", _BASE, "--enable-lora", "--max-loras", str(len(_KINDS) * options.adapters)
        # Guesses would pay differently for each adapter's text.
        flags += "--no-speculation", "--standby", "0", "--lora-modules"
        for kind, own in names.items():
            for seed, name in enumerate(own):
                write_adapter(Path(folder, name), hub.read_json(config), *_KINDS[kind], seed)
                flags.append(f"{name}={folder}/{name}")
        (server := deployment.serve(options.model, *flags)).wait_serving()
        batches = {kind: (own * options.batch)[: options.batch] for kind, own in ({_BASE: [_BASE]} | names).items()}
        # A shard prepares each size of batch when it first meets it, so these requests end one by one.
        for models in batches.values():
            measure(server, models, 2, range(2, 2 + options.batch))
        rates: dict[str, list[tuple[float, float]]] = {kind: [] for kind in batches}
        # The kinds take turns, so that a busy machine slows them alike.
        for _ in range(options.rounds):
            for kind in random.sample(list(batches), len(batches)):
                lengths = [options.output_tokens] * options.batch
                rates[kind].append(measure(server, batches[kind], options.prompt_tokens, lengths))
    for kind, own_rates in rates.items():
        whole, decoding = map(describe, zip(*own_rates, strict=True), zip(*rates[_BASE], strict=True))
        print(f"{kind:<15}whole: {whole}decoding: {decoding}")


if __name__ == "__main__":
    main()
