"""What each lane of a drafter's cache holds. Every rank keeps the same account, because all see the same tokens."""

from collections.abc import Sequence

from phalanx.protos import BLOCK_SIZE


class TextLane:
    """For a draft model: a sequence's recent text, of which the start has been computed.

    The text's first token is at position 0 of the lane, wherever it is in its sequence.
    """

    def __init__(self, capacity: int, rewinds: bool) -> None:
        """Without `rewinds`, as with recurrent layers, what has been computed can only be extended or dropped whole."""
        self._capacity, self._rewinds = capacity, rewinds
        self.start = self.computed = 0
        """The position of `text` in its sequence, and how much of `text` and then of `_guesses` the cache has."""
        self.text: list[int] = []
        self._guesses: list[int] = []

    @property
    def behind(self) -> int:
        return max(len(self.text) - self.computed, 0)

    def write(self, first: int, tokens: Sequence[int], guesses: int) -> None:
        """Replaces the text from position `first` on, and makes room for that many guesses after it.

        The last token is left to be computed, since its logits give the first guess.
        """
        if first < self.start < first + len(tokens):
            first, tokens = self.start, tokens[self.start - first :]
        if not 0 <= (offset := first - self.start) <= len(self.text):
            self.start, self.computed, self.text, offset = first, 0, [], 0
        same = offset
        for old, new in zip(self.text[offset:] + self._guesses, tokens[:-1], strict=False):
            if old != new:
                break
            same += 1
        if same < self.computed:
            self.computed = same if self._rewinds else 0
        self.text[offset:], self._guesses = tokens, []
        if len(self.text) + max(guesses - 1, 0) > self._capacity:
            # Half, so that computing the text again costs one more token for each new one.
            dropped = len(self.text) - max(self._capacity // 2, 1)
            self.start, self.computed, self.text = self.start + dropped, 0, self.text[dropped:]

    def add_guess(self, token: int) -> None:
        """Notes a guess that the cache now has, which need not be computed again if it proves right."""
        if self._rewinds:
            self._guesses.append(token)
            self.computed += 1


class HeadLane:
    """For a head: an entry for each position that it has been shown, with the gaps between them closed up."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._count = self._end = 0

    def cut(self, position: int) -> None:
        """Forgets all from that position on. If it had gaps there, it forgets as much of the text before."""
        self._count, self._end = max(self._count - max(self._end - position, 0), 0), min(self._end, position)

    def place(self, first: int, rows: int, guesses: int) -> range:
        """Where the last of these rows go, which begin at position `first`. Room is left for that many guesses."""
        self.cut(first)
        start, self._end = self._count, first + rows
        if start + rows + max(guesses - 1, 0) > self._capacity:
            # Attention leans on a text's first tokens, so those stay.
            start, rows = min(start, BLOCK_SIZE, self._capacity // 4), min(rows, max(self._capacity // 2, 1))
        self._count = start + rows
        return range(start, self._count)
