"""Stop strings, matched in text that is still arriving."""

from collections.abc import Sequence


class StopStrings:
    """Holds text back for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str] = (), keep: bool = False) -> None:
        self._stops = stops
        self._firsts = frozenset(stop[0] for stop in stops)
        self._keep = keep
        self.is_active = True
        """False while a completion is short of min_tokens."""
        self.held = ""
        self.found: str | None = None

    def add(self, new: str, is_last: bool = False) -> str:
        """Returns the text that is now known to come before any stop string."""
        if not (self._stops and self.is_active) or (not self.held and self._firsts.isdisjoint(new)):
            return new
        text = self.held + new
        if matches := [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]:
            (start, self.found), self.held = min(matches), ""
            return text[: start + self._keep * len(self.found)]
        places = (i for i, character in enumerate(text) if character in self._firsts)
        starts = (i for i in places if any(stop.startswith(text[i:]) for stop in self._stops))
        cut = len(text) if is_last else next(starts, len(text))
        self.held = text[cut:]
        return text[:cut]
