"""What int8 and int4 cost in perplexity, and what they save in memory and time, on CPU shards.

    python -m benchmarks.quantization [MODEL] [--kv-cache]

int4 is the model rounded to nearest, in groups of 64, and written as an AWQ checkpoint. Real AWQ and GPTQ calibrate on
text, and lose less. The text is the start of Python's own language reference.

With --kv-cache, the weights stay bfloat16, and the table has the perplexity with each type of KV cache.
"""

import argparse
import contextlib
import math
import signal
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download

from phalanx.bench.deployment import Deployment
from phalanx.client import Client
from tests.models import REAL
from tests.packing import save_packed, weight_bytes

WINDOWS, WINDOW = 8, 1024


def perplexity(client: Client) -> float:
    token_ids, scores = client.tokenize("\n".join(topics.values())), []
    for start in range(0, WINDOWS * WINDOW, WINDOW):
        response = client.generate(token_ids[start : start + WINDOW], max_tokens=1, prompt_logprobs=0)
        scores += [entry.logprob for entry in response.prompt_logprobs]
    return math.exp(-statistics.fmean(scores))


def decode_rate(client: Client) -> float:
    parts = client.stream("Once upon a time", max_tokens=129, temperature=0, ignore_eos=True)
    next(parts)
    started = time.perf_counter()
    return sum(len(part.token_ids) for part in parts) / (time.perf_counter() - started)


def compare_caches(folder: Path) -> None:
    print("| `--kv-cache-dtype` | Perplexity |\n|---|---|")
    for cache in ("auto", "fp8"):
        with Deployment() as deployment:
            server = deployment.serve(folder, "--device", "cpu", "--kv-cache-dtype", cache)
            server.wait_serving()
            with server.client() as client:
                print(f"| {cache} | {perplexity(client):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=REAL, help="a model with one safetensors file")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kv-cache", action="store_true", help="compare types of KV cache, and not of weights")
    arguments = parser.parse_args()
    # So that the servers are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    model = arguments.model
    source = Path(
        model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    )
    if arguments.kv_cache:
        return compare_caches(source)

    with tempfile.TemporaryDirectory() as packed, Deployment() as deployment, contextlib.ExitStack() as stack:
        save_packed(source, Path(packed), "awq", group_size=64)
        clients, sizes = {}, {}
        for name, (folder, made) in {
            "bfloat16": (source, ""),
            "int8": (source, "int8"),
            "int4": (Path(packed), ""),
        }.items():
            server = deployment.serve(folder, "--device", "cpu", *(["--quantization", made] if made else []))
            server.wait_serving()
            clients[name], sizes[name] = stack.enter_context(server.client()), weight_bytes(folder, made)
        rounds = [{name: decode_rate(client) for name, client in clients.items()} for _ in range(arguments.rounds)]
        rates = {name: statistics.median(each[name] for each in rounds) for name in clients}
        print("| Weights | Perplexity | MiB | Decoded tokens a second |\n|---|---|---|---|")
        for name, client in clients.items():
            memory = f"{sizes[name] / 2**20:.0f} ({sizes[name] / sizes['bfloat16']:.2f})"
            speed = f"{rates[name]:.0f} ({rates[name] / rates['bfloat16']:.2f})"
            print(f"| {name} | {perplexity(client):.2f} | {memory} | {speed} |")


if __name__ == "__main__":
    main()
