"""A format's tags in a Lark grammar. llguidance never takes text for a special token, so each must be named by id."""

import json
import re
from collections.abc import Iterable, Mapping

from phalanx.scheduler.text.tools.syntax.xml_values import BareText

ANY_TEXT = BareText(lengths=((0, None),))


def literal(text: str) -> str:
    """The text as a terminal of a Lark grammar."""
    return json.dumps(text, ensure_ascii=False)


class Spelling:
    """Gathers the rules of one grammar."""

    def __init__(self, special_ids: Mapping[str, int], markers: Iterable[str]) -> None:
        self.rules: list[str] = []
        self._ids = {marker: special_ids[marker] for marker in markers if marker in special_ids}
        self._markers = re.compile(f"({'|'.join(map(re.escape, self._ids)) or '(?!)'})")

    def define(self, body: str, kind: str = "rule") -> str:
        """Returns the new rule's name. A `kind` in capitals makes a terminal."""
        self.rules.append(f"{(name := f'{kind}_{len(self.rules)}')}: {body}")
        return name

    def write(self, text: str) -> str:
        pieces = filter(None, self._markers.split(text))
        return " ".join(f"<[{self._ids[piece]}]>" if piece in self._ids else literal(piece) for piece in pieces)

    def closed(self, bare: BareText, end: str) -> str:
        """Text that does not have `end` inside, and then `end`."""
        inside = re.sub(r"[\\/|.*+?()\[\]{}^$]", r"\\\g<0>", end)
        lengths = (f"{{{least},{'' if most is None else most}}}" for least, most in bare.lengths)
        texts = [*map(literal, bare.choices), *(f"(/(?s:.){n}/ & ~/(?s:.*){inside}(?s:.*)/)" for n in lengths)]
        # The lexer is greedy, so the plain start of `end` has to be in the same terminal.
        plain = self._markers.split(end)[0]
        terminal = self.define(f"({' | '.join(texts)}) {self.write(plain)}", "TEXT")
        return f"{terminal} {self.write(end[len(plain) :])}"
