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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from phalanx.bench.deployment import Deployment
from phalanx.client import Client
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


def tokens_per_s(client: Client, models: Sequence[str], prompt_tokens: int, output_tokens: int) -> float:
    """Of one request to each of `models`, all at once. No prompt is in the prefix cache."""

    def generate(model: str) -> int:
        prompt = random.choices(range(100, 10_000), k=prompt_tokens)
        return len(client.generate(prompt, model=model, max_tokens=output_tokens, ignore_eos=True).token_ids)

    with ThreadPoolExecutor(len(models)) as threads:
        started = time.perf_counter()
        return sum(threads.map(generate, models)) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", default=MODEL)
    for flag, default in (("adapters", 8), ("batch", 16), ("prompt-tokens", 32), ("output-tokens", 64), ("rounds", 5)):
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
        rates: dict[str, list[float]] = {kind: [] for kind in batches}
        with server.client() as client:
            for models in batches.values():
                tokens_per_s(client, models, 2, 4)
            # The kinds take turns, so that a busy machine slows them alike.
            for _ in range(options.rounds):
                for kind, models in batches.items():
                    rates[kind].append(tokens_per_s(client, models, options.prompt_tokens, options.output_tokens))
    for kind, own_rates in rates.items():
        shares = sorted(rate / base for rate, base in zip(own_rates, rates[_BASE], strict=True))
        spread = f"{statistics.median(shares):.0%} of the base ({shares[0]:.0%} to {shares[-1]:.0%})"
        print(f"{kind:<15}{statistics.median(own_rates):7,.0f} tokens/s  {spread}")


if __name__ == "__main__":
    main()
