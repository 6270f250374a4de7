"""What the engines are asked to do. Prompts are new each time, or a prefix cache would do the work."""

import random
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

from phalanx.bench.load import random_prompt


class Workload(NamedTuple):
    requests: int
    prompt: Callable[[], str]
    output_len: int
    temperature: float = 0


def _passage(words: int) -> list[str]:
    """Prose that every Python installation has: its language reference."""
    text = topics[random.choice(["execmodel", "objects", "naming", "exceptions", "calls"])].split()
    text = [word for word in text if word.isascii() and any(map(str.isalpha, word))]
    start = random.randrange(len(text) - words)
    return text[start : start + words]


def _copy() -> str:
    words = _passage(130)
    return f"Note {random.getrandbits(16)}: {' '.join(words)}\n\nThe same note, word for word: {' '.join(words[:6])}"


def _prose() -> str:
    return f"Note {random.getrandbits(16)}: {' '.join(_passage(100))}"


def _words(count: int) -> Callable[[], str]:
    return lambda: random_prompt(random.Random(), count)


ONE, SIXTEEN, PREFILL = "1 request", "16 requests", "Prefill of 1,024"
COPY, PROSE, PROSE_SIXTEEN = "1 request copies", "1 request writes", "16 requests write"
PLAIN_INPUT_LENS = {ONE: 128, SIXTEEN: 128, PREFILL: 1024}
WORKLOADS = {
    ONE: Workload(1, _words(128), 128),
    SIXTEEN: Workload(16, _words(128), 128),
    PREFILL: Workload(1, _words(1024), 1),
    COPY: Workload(1, _copy, 128),
    # Sampled, because a small model's greedy text falls into loops, which are easy to guess.
    PROSE: Workload(1, _prose, 128, temperature=1),
    PROSE_SIXTEEN: Workload(16, _prose, 128, temperature=1),
}


def tokens_of(work: str) -> int:
    """Those that its rate counts."""
    requests, _, output_len, _ = WORKLOADS[work]
    return requests * (PLAIN_INPUT_LENS[work] if output_len == 1 else output_len)
