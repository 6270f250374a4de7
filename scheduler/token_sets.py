"""Sets of token ids that stay about as small as the message that brought them."""

import bisect
from array import array
from collections.abc import Iterable, Iterator, Set

_FEW = 64


class _Packed(Set[int]):
    """Four bytes an id, where a frozenset takes some eighty."""

    def __init__(self, token_ids: Iterable[int]) -> None:
        self._sorted = array("i", sorted(token_ids))

    def __contains__(self, token_id: object) -> bool:
        place = bisect.bisect_left(self._sorted, token_id) if isinstance(token_id, int) else len(self)
        return place < len(self) and self._sorted[place] == token_id

    def __iter__(self) -> Iterator[int]:
        return iter(self._sorted)

    def __len__(self) -> int:
        return len(self._sorted)

    def __repr__(self) -> str:
        return repr(self._sorted)


def token_set(token_ids: Iterable[int]) -> Set[int]:
    """A few are a frozenset, which is faster to ask about every token."""
    distinct = frozenset(token_ids)
    return distinct if len(distinct) <= _FEW else _Packed(distinct)
