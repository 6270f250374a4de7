"""The pages of the KV mirror, each of which can hold a copy of one block, or of one state."""

from collections.abc import Collection, Iterable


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
        """The pages that would be free if they were not barred or lent."""
        self.lent: set[int] = set()
        """The pages that a job of the KV store may read or write. No step may write them."""
        self.are_safe: bool | None = True
        """Whether every page that a straggler may write is barred. None until a step of the epoch has said."""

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
        (self._set_aside if self.is_barred(page) or page in self.lent else self._free).append(page)

    def end_loans(self, pages: Iterable[int]) -> None:
        self.lent.difference_update(pages)
        self._free_set_aside()

    def bar(self, epoch: int, pages: Collection[int]) -> None:
        """Also bars the lent pages. A job that read one late would store another prefix under its name."""
        self._barred[epoch], self.are_safe = {*pages, *self.lent}, None
        self.lent.clear()

    def is_barred(self, page: int) -> bool:
        return bool(self._barred) and any(page in pages for pages in self._barred.values())

    def keep_barred(self, stragglers: set[int]) -> bool:
        """Clears the pages of all other epochs. False if a straggler's are unknown, so that no page is safe.

        That happens when a group comes back to a machine that it had left, where nobody could see the straggler.
        """
        if stragglers == self._barred.keys():
            self.are_safe = True
            return True
        forgotten = {epoch for epoch in stragglers - self._barred.keys() if epoch <= self._last_cleared}
        self._last_cleared = max([self._last_cleared, *(self._barred.keys() - stragglers)])
        # Any other epoch that is not listed never had a step.
        self._barred = {epoch: self._barred.get(epoch, ()) for epoch in stragglers - forgotten}
        self._free_set_aside()
        self.are_safe = not forgotten
        return not forgotten

    def _free_set_aside(self) -> None:
        set_aside, self._set_aside = self._set_aside, []
        for page in set_aside:
            self.give_back(page)
