"""Compares a server's embeddings and reranking with sentence-transformers, for speed and for accuracy, on one CPU.

python -m benchmarks.embeddings

The server is called over HTTP, by a client that shares its cores. sentence-transformers runs in this process, in
float32, at the fastest of a few batch sizes. The two take turns, so that both meet the same noise.
"""

import argparse
import base64
import functools
import random
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import numpy.typing as npt

from phalanx.bench.deployment import Deployment

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_QUERY = "What happens to a request when a shard is killed?"
_BATCH_SIZES = (16, 32, 64, 128)

Results = npt.NDArray[np.float32]
Run = Callable[[Sequence[str]], Results]


def workloads(sentences: int, passages: int) -> dict[str, list[list[str]]]:
    """The texts of each call. They are drawn from the manual, so their lengths vary as real texts' do."""
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    blocks = (" ".join(block.split()) for page in pages for block in page.read_text().split("\n\n"))
    paragraphs = [block for block in blocks if block[:1].isalpha()]
    short = [sentence for paragraph in paragraphs for sentence in re.split(r"(?<=\.) ", paragraph)]
    draw = random.Random(0)
    return {
        f"{sentences} sentences": [draw.choices(short, k=sentences)],
        f"{passages} passages": [draw.choices([each for each in paragraphs if len(each) > 300], k=passages)],
        "1 sentence a call": [[sentence] for sentence in draw.choices(short, k=40)],
    }


def embed(client: httpx.Client, texts: Sequence[str]) -> Results:
    body = {"input": texts, "encoding_format": "base64", "truncate_prompt_tokens": -1}
    found = client.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
    return np.stack([np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in found])


def rerank(client: httpx.Client, texts: Sequence[str]) -> Results:
    body = {"query": _QUERY, "documents": texts, "truncate_prompt_tokens": -1}
    found = client.post("/v1/rerank", json=body).raise_for_status().json()["results"]
    return np.array([each["relevance_score"] for each in sorted(found, key=lambda each: each["index"])], np.float32)


def open_peer(model: str, reranks: bool) -> Callable[..., Results]:
    """Takes texts and a batch_size."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    peer: Any = (CrossEncoder if reranks else SentenceTransformer)(model, device="cpu").float()
    if reranks:
        return lambda texts, batch_size: peer.predict([(_QUERY, text) for text in texts], batch_size=batch_size)
    return lambda texts, batch_size: peer.encode(texts, batch_size=batch_size)


def timed(run: Run, calls: Sequence[Sequence[str]]) -> tuple[float, Results]:
    # Each side's threads spin for a moment after its work, which would slow the other side.
    time.sleep(0.25)
    began = time.perf_counter()
    results = [run(texts) for texts in calls]
    return time.perf_counter() - began, np.concatenate(results)


def compare(ours: Run, peer: Callable[..., Results], calls: Sequence[Sequence[str]], rounds: int) -> str:
    batched = [functools.partial(peer, batch_size=size) for size in _BATCH_SIZES if size == 16 or size < len(calls[0])]
    ours(calls[0]), batched[0](calls[0][:16])
    theirs = min(batched, key=lambda run: timed(run, calls)[0])
    turns = [(timed(ours, calls), timed(theirs, calls)) for _ in range(rounds)]
    (_, found), (_, expected) = turns[-1]
    own_rate, peer_rate = (len(found) / statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
    ratios = sorted(other[0] / own[0] for own, other in turns)
    return (
        f"{own_rate:7.0f}  {peer_rate:5.0f}  {theirs.keywords['batch_size']:5}  {statistics.median(ratios):5.2f} "
        f"({ratios[0]:.2f} to {ratios[-1]:.2f})  {np.abs(found - expected).max():.1e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--embedder", default=EMBEDDER, help="empty for none")
    parser.add_argument("--reranker", default=RERANKER, help="empty for none")
    parser.add_argument("--dtype", default="float32", help="the server's")
    parser.add_argument("--sentences", type=int, default=128)
    parser.add_argument("--passages", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for model, call in ((arguments.embedder, embed), (arguments.reranker, rerank)):
        if not model:
            continue
        with Deployment() as deployment:
            server = deployment.serve(model, "--device", "cpu", "--dtype", arguments.dtype, "--standby", 0)
            peer = open_peer(model, reranks=call is rerank)
            server.wait_serving()
            print(f"{model}\n{'texts a second':20}  Phalanx   peer  batch  ratio (range)         largest difference")
            with httpx.Client(base_url=f"http://{server.address('http')}", timeout=600) as client:
                for name, calls in workloads(arguments.sentences, arguments.passages).items():
                    row = compare(functools.partial(call, client), peer, calls, arguments.rounds)
                    print(f"{name:20}  {row}", flush=True)


if __name__ == "__main__":
    main()
