"""The pages of the KV mirror, each of which can hold a copy of one block, or of one state."""

from collections.abc import Collection


class Pages:
    """Unlike blocks, pages outlive an epoch. So a frozen worker that wakes could still write to its steps' pages."""

    def __init__(self) -> None:
        self.size = 0
        self._never_used = 0
        self._free: list[int] = []
        self._barred: dict[int, Collection[int]] = {}
        """For each epoch that may have a worker left, the pages that it may write."""
        self._last_cleared = 0
        self._set_aside: list[int] = []
        """The pages that would be free if they were not barred."""

    def reset(self, size: int) -> None:
        """Frees all pages. A barred page stays barred."""
        self.size, self._never_used, self._free, self._set_aside = size, 0, [], []

    def take(self) -> int | None:
        """A page that has been used comes first, since its memory is committed already."""
        while not self._free and self._never_used < self.size:
            self.give_back(self._never_used)
            self._never_used += 1
        return self._free.pop() if self._free else None

    def give_back(self, page: int) -> None:
        (self._set_aside if self.is_barred(page) else self._free).append(page)

    def bar(self, epoch: int, pages: Collection[int]) -> None:
        self._barred[epoch] = pages

    def is_barred(self, page: int) -> bool:
        return bool(self._barred) and any(page in pages for pages in self._barred.values())

    def keep_barred(self, stragglers: set[int]) -> bool:
        """Clears the pages of all other epochs. False if a straggler's are unknown, so that no page is safe.

        That happens when a group comes back to a machine that it had left, where nobody could see the straggler.
        """
        if stragglers == self._barred.keys():
            return True
        forgotten = {epoch for epoch in stragglers - self._barred.keys() if epoch <= self._last_cleared}
        self._last_cleared = max([self._last_cleared, *(self._barred.keys() - stragglers)])
        # Any other epoch that is not listed never had a step.
        self._barred = {epoch: self._barred.get(epoch, ()) for epoch in stragglers - forgotten}
        set_aside, self._set_aside = self._set_aside, []
        for page in set_aside:
            self.give_back(page)
        return not forgotten
