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


def _dice() -> str:
    """Every few words of such a list have come before, and what followed them then says nothing."""
    return "Throws of a die: " + " ".join(random.choices(("one", "two", "three", "four", "five", "six"), k=120))


_QUESTIONS = (
    "Explain in detail how {} works.",
    "Write a short essay on the history of {}.",
    "What should a beginner know about {}? Give five points, and explain each.",
    "Describe the advantages and the drawbacks of {} in a few paragraphs.",
)
_SUBJECTS = (
    *("solar power", "a database index", "vaccination", "the stock market", "public transport", "machine translation"),
    *("crop rotation", "the printing press", "a jet engine", "online learning", "recycling", "version control"),
)
_unasked: list[str] = []


def _question() -> str:
    """Its answer is new text, and longer than the workload takes of it."""
    if not _unasked:
        _unasked.extend(question.format(subject) for question in _QUESTIONS for subject in _SUBJECTS)
        random.shuffle(_unasked)
    return _unasked.pop()


def _words(count: int) -> Callable[[], str]:
    return lambda: random_prompt(random.Random(), count)


ONE, SIXTEEN, PREFILL = "1 request", "16 requests", "Prefill of 1,024"
COPY, PROSE, PROSE_SIXTEEN = "1 request copies", "1 request writes", "16 requests write"
DICE = "1 request writes random words"
CHAT, CHAT_SAMPLED = "Greedy chat", "Chat at temperature 0.7"
PLAIN_INPUT_LENS = {ONE: 128, SIXTEEN: 128, PREFILL: 1024}
WORKLOADS = {
    ONE: Workload(1, _words(128), 128),
    SIXTEEN: Workload(16, _words(128), 128),
    PREFILL: Workload(1, _words(1024), 1),
    COPY: Workload(1, _copy, 128),
    # Sampled, because a small model's greedy text falls into loops, which are easy to guess.
    PROSE: Workload(1, _prose, 128, temperature=1),
    PROSE_SIXTEEN: Workload(16, _prose, 128, temperature=1),
    DICE: Workload(1, _dice, 128, temperature=1),
    CHAT: Workload(1, _question, 128),
    CHAT_SAMPLED: Workload(1, _question, 128, temperature=0.7),
}


def tokens_of(work: str) -> int:
    """Those that its rate counts."""
    requests, _, output_len, _ = WORKLOADS[work]
    return requests * (PLAIN_INPUT_LENS[work] if output_len == 1 else output_len)
