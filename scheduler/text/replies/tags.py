"""Describes arguments that are written as a tagged key and a tagged value for each parameter."""

from typing import NamedTuple


class ParameterTags(NamedTuple):
    """Plain data, so that the parser and the grammar process work from one description."""

    key: str
    key_end: str
    value_end: str
    call_end: str
    value: str = ""
    """Comes between `key_end` and the value."""
    json_value: str = ""
    """Takes the place of `value` if the value is no string. Without it, only the tool's schema tells "5" from 5."""
    quote: str = ""
    """Surrounds a key."""
    gap: str = "\n"
    """The white space that the template writes between tags."""
    after_call: tuple[str, ...] = ()
    """What follows `call_end` in a proper reply. Empty if any text may."""
    follows_name: bool = False
    """Whether the arguments come right after the tool's name, with no mark that ends the name."""
    markers: tuple[str, ...] = ()
    """The parts of the tags that may be special tokens."""

    @property
    def is_value_tagged(self) -> bool:
        """Whether `value` is a tag of its own, so that white space may come before it."""
        return self.value.startswith("<")

    def read_key(self, written: str) -> str:
        """Models also use the other kind of quote, or none."""
        return written.strip().strip("\"'") if self.quote else written
