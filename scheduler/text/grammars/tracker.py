"""Tells a guide where a reply stands: in its thought, its answer or a call."""

from collections.abc import Collection, Sequence

from phalanx.scheduler.text.detokenizer import Detokenizer, hidden_ids
from phalanx.scheduler.text.replies.reader import ReplyReader
from phalanx.scheduler.text.tokenizer import Tokenizer


class Tracker:
    """Runs the parser that the caller's output goes through, so a mask and the output never disagree on the place."""

    def __init__(
        self,
        reader: ReplyReader,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        markers: Collection[str],
        skips_special: bool,
    ) -> None:
        self.reader, self.tokenizer = reader, tokenizer
        self._detokenizer = Detokenizer(tokenizer, prompt, hidden_ids(tokenizer, markers, skips_special))

    def add(self, token_id: int) -> None:
        self.reader.add(self._detokenizer.add(token_id))
        self.reader.take_parts()
