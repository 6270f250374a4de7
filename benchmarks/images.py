"""The time from a picture's file to the first token, beside transformers', in turns: python -m benchmarks.images"""

import argparse
import io
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
import transformers
from PIL import Image

from phalanx.bench.deployment import Deployment

_QUESTION = "What is in this picture?"
_SETTLE_S = 1
"""For the threads of one engine to stop spinning before the other's turn."""


def _transformers(name: str, dtype: str) -> Callable[[bytes], object]:
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=getattr(torch, dtype))
    processor = transformers.AutoProcessor.from_pretrained(name)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}

    def first_token(file: bytes) -> object:
        text = processor.apply_chat_template([turn], add_generation_prompt=True)
        inputs = processor(images=[Image.open(io.BytesIO(file))], text=text, return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=1, do_sample=False)

    return first_token


def _photograph(seed: int) -> bytes:
    """Each is new, so that no cache helps."""
    blotches = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (30, 40, 3), np.uint8))
    blotches.resize((1600, 1200)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--turns", type=int, default=3)
    flags = parser.parse_args()
    with Deployment() as deployment:
        engines = {"transformers": _transformers(flags.model, flags.dtype)}
        for count in flags.shards:
            server = deployment.serve(
                flags.model, "--device", "cpu", "--dtype", flags.dtype, "-tp", count, "--standby", 0
            )
            server.wait_serving()
            engines[f"phalanx, -tp {count}"] = lambda file, client=server.client(): client.generate(  # noqa: B008
                [{"role": "user", "content": [{"image": file}, _QUESTION]}], max_tokens=1
            )
        times: dict[str, list[float]] = {name: [] for name in engines}
        for turn in range(flags.turns):
            for name, first_token in engines.items():
                file = _photograph(turn)
                time.sleep(_SETTLE_S)
                began = time.monotonic()
                first_token(file)
                times[name].append(time.monotonic() - began)
    for name, seconds in times.items():
        ratio = statistics.median(seconds) / statistics.median(times["transformers"])
        print(f"{name:16} {statistics.median(seconds):6.1f} s  {ratio:.2f}  ({min(seconds):.1f} to {max(seconds):.1f})")


if __name__ == "__main__":
    main()
