"""Finds the prefix that a prompt is routed by, and remembers where longer prefixes went.

No fixed length will do. A short prefix is the same for all chats with one system prompt, and a long one changes with
each turn. So a prompt's key is its tokens up to one block past its longest *common* prefix: one after which many
prompts have lately parted ways. Gateways see samples of the same traffic, so they find the same common prefixes.
"""

import hashlib
import itertools
from array import array
from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass, field

from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.request import Request

FORKS_TO_BE_COMMON = 3
"""A chat's next turn is one fork, and an edited message a second. With more, gateways would disagree for longer."""
MEMORY_BYTES = 32 << 20
_BRANCH_BYTES, _FORK_BYTES = 560, 160


@dataclass(eq=False, slots=True)
class Branch:
    """The blocks that one prompt added to those that were known. Later prompts may leave it at any block."""

    hashes: "array[int]"
    """Each names a block and all blocks before it. No token is kept."""
    key: int = 0
    address: str = ""
    """Where the last prompt that ended its known part here went, and under which key."""
    forks: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By a number of its blocks: how many prompts have left it there, and the number of the first of those prompts."""

    @property
    def size_bytes(self) -> int:
        return _BRANCH_BYTES + 8 * len(self.hashes) + _FORK_BYTES * len(self.forks)


@dataclass(slots=True)
class PrefixRoute:
    key: int
    """The same on every gateway that knows the same common prefixes."""
    address: str
    """The replica that was given the longest known part of the prompt, or empty."""
    branch: Branch | None

    def went_to(self, address: str) -> None:
        self.address = address
        if self.branch:
            self.branch.key, self.branch.address = self.key, address


class PrefixTree:
    """The prompts that a gateway has seen lately, as a tree of block hashes. The least recently used go first."""

    def __init__(self, limit_bytes: int = MEMORY_BYTES) -> None:
        self.size_bytes = 0
        self._limit_bytes = limit_bytes
        self._branches = OrderedDict[int, Branch]()
        """By the hash of the first block."""
        self._prompts = 0

    def add(self, request: Request, scope: object, window: int) -> PrefixRoute:
        """A prefix becomes common if it has enough forks within `window` prompts. `scope` stands for the model."""
        self._prompts += 1
        hashes = _block_hashes(request, scope)
        path, known, shared = self._walk(hashes)
        last = path[-1][0] if path else None
        own = last
        if known < len(hashes):
            own = self._branches[hashes[known]] = Branch(hashes[known:])
            self.size_bytes += own.size_bytes
            if last:
                self._count_fork(last, shared, window)
        common = start = 0
        for branch, blocks in path:
            for at, (count, _) in branch.forks.items():
                if count >= FORKS_TO_BE_COMMON and at <= blocks:
                    common = max(common, start + at)
            start += blocks
        key = _key(request, (common + 1) * BLOCK_SIZE)
        # A choice made under another key is dropped, so that this gateway agrees with those that never made it.
        address = last.address if last and last.key == key else ""
        for branch, _ in reversed(path):
            self._branches.move_to_end(branch.hashes[0])
        while self.size_bytes > self._limit_bytes:
            self.size_bytes -= self._branches.popitem(last=False)[1].size_bytes
        return PrefixRoute(key, address, own)

    def _walk(self, hashes: "array[int]") -> tuple[list[tuple[Branch, int]], int, int]:
        """The branches that the prompt follows, each with its blocks in common; their total; and the last of them."""
        path, known, shared = [], 0, 0
        while known < len(hashes) and (branch := self._branches.get(hashes[known])):
            shared = _shared_blocks(branch.hashes, hashes, known)
            path.append((branch, shared))
            known += shared
        return path, known, shared

    def _count_fork(self, branch: Branch, at: int, window: int) -> None:
        self.size_bytes += _FORK_BYTES * (at not in branch.forks)
        count, first = branch.forks.get(at, (0, self._prompts))
        if count < FORKS_TO_BE_COMMON and self._prompts - first > window:
            count, first = 0, self._prompts
        branch.forks[at] = count + 1, first


def _shared_blocks(branch: "array[int]", hashes: "array[int]", start: int) -> int:
    blocks = range(min(len(branch), len(hashes) - start))
    return bisect_left(blocks, True, key=lambda index: branch[index] != hashes[start + index])


def _block_hashes(request: Request, scope: object) -> "array[int]":
    """Python's own hash is quick, and these never leave the process. A collision costs only a cache miss."""
    packed, size = request.prompt.tobytes(), BLOCK_SIZE * request.prompt.itemsize
    blocks = [packed[start : start + size] for start in range(0, len(packed) - size + 1, size)]
    for start, image in request.images:
        if start // BLOCK_SIZE < len(blocks):
            blocks[start // BLOCK_SIZE] += image.digest
    first = hash((scope, request.shared.salt))
    return array("q", itertools.accumulate(map(hash, blocks), lambda *pair: hash(pair), initial=first))[1:]


def _key(request: Request, tokens: int) -> int:
    digest = hashlib.sha256(request.shared.salt + request.prompt[:tokens].tobytes())
    for start, image in request.images:
        if start < tokens:
            digest.update(image.digest)
    return int.from_bytes(digest.digest()[:8], "little")
