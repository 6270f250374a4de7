"""Turns texts, and pairs of texts, into the inputs of a model that embeds or scores.

A text is only text: `[SEP]` in a document is not the separator. The model's own prompts and templates may spell one.
"""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tokenizers import Encoding, normalizers

from phalanx.errors import InvalidRequestError
from phalanx.formats.sentence_model import Pooling
from phalanx.scheduler.model import Model
from phalanx.scheduler.request import Pool
from phalanx.scheduler.text.tokenizer import Tokenizer, check_text

_BATCH_CHARACTERS = 200_000
"""Tokenising takes hundreds of bytes for each character, so it is done this much at a time."""
_PAIR_ROLES = ("query", "document")
"""What sentence-transformers and vLLM give a reranker's chat template."""

PooledInput = tuple[Sequence[int], Pool]


class Fit(NamedTuple):
    """How long an input may be, with its special tokens, and what becomes of a longer one."""

    most: int
    cuts: bool = False
    cuts_left: bool = False

    def keep(self, token_ids: Sequence[int], count: int) -> Sequence[int]:
        return token_ids[max(0, len(token_ids) - count) :] if self.cuts_left else token_ids[:count]

    def check(self, length: int, own_tokens: int, what: str, field: str) -> None:
        """`own_tokens` are those that the model adds, which are never cut."""
        if length > self.most and not self.cuts:
            raise self.too_long(what, f"{length:,} tokens", field)
        if length > self.most and own_tokens >= self.most:
            raise InvalidRequestError(
                f"Cut to {self.most} tokens, {what} would keep no text, since this model adds {own_tokens} of its own.",
                "truncate_prompt_tokens",
            )

    def too_long(self, what: str, size: str, field: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"This model's maximum context length is {self.most} tokens, and {what} has {size} "
            "(context_length_exceeded); shorten it, or set truncate_prompt_tokens to -1 to have it cut.",
            field,
        )


class PooledInputs:
    """Safe to use from several threads."""

    def __init__(self, model: Model, pooling: Pooling, tokenizer: Tokenizer) -> None:
        self._pooling, self._tokenizer = pooling, tokenizer
        self._lower = normalizers.Lowercase().normalize_str if pooling.lower_case else str
        self.opening, self.closing = _added(tokenizer.backend.encode("a"))
        """The special tokens around one text."""
        self._around_pair = _added(pair := tokenizer.backend.encode("a", "b"))
        has_types = pooling.is_encoder and json.loads(model.config_json).get("type_vocab_size", 2) > 1
        self._type_shift = None
        """Where token type 1 starts, counted from the start of the second text."""
        if has_types and 1 in pair.type_ids:
            self._type_shift = pair.type_ids.index(1) - _spans(pair)[1].start
        template = str(tokenizer.pretrained.chat_template)
        self._has_pair_template = all(re.search(f"[\"']{role}[\"']", template) for role in _PAIR_ROLES)

    def of_tokens(self, inputs: Iterable[Sequence[int]], fit: Fit) -> Iterator[PooledInput]:
        """A cut input keeps the special tokens at its ends, as a cut text does."""
        for index, given in enumerate(inputs):
            token_ids = list(given)
            opening, closing = (self.opening, self.closing) if self.is_framed(token_ids) else ([], [])
            fit.check(len(token_ids), own := len(opening) + len(closing), f"input {index}", "input")
            kept = fit.keep(token_ids[len(opening) : len(token_ids) - len(closing)], fit.most - own)
            yield self._input([*opening, *kept, *closing])

    def of_texts(
        self,
        texts: Sequence[str],
        fit: Fit,
        prompt: str = "",
        add_special_tokens: bool = True,
        noun: str = "input",
        most_each: int = 0,
    ) -> Iterator[PooledInput]:
        """`most_each`, if not 0, cuts each text before it has to fit."""
        opening, closing = (self.opening, self.closing) if add_special_tokens else ([], [])
        own, field = len(opening) + len(closing), "documents" if noun == "document" else noun
        if self._pooling.uses_chat_template:
            rows = ([text] for text in self._bounded(texts, fit, noun, field, most_each))
            yield from self._by_template(rows, ["user"], fit, prompt, noun + " {}", field)
            return
        is_skipped = bool(prompt) and not self._pooling.include_prompt
        skipped = len(self._after(prompt, "")) if is_skipped else 0
        for index, token_ids in enumerate(self._encode(texts, fit, prompt, noun, field, most_each)):
            fit.check(own + len(token_ids), own, f"{noun} {index}", field)
            kept = fit.keep(token_ids, fit.most - own)
            lost = (len(token_ids) - len(kept)) * fit.cuts_left
            yield self._input([*opening, *kept, *closing], is_skipped * (len(opening) + max(0, skipped - lost)))

    def of_pairs(
        self, queries: Sequence[str], documents: Sequence[str], fit: Fit, prompt: str, most_each: tuple[int, int]
    ) -> Iterator[PooledInput]:
        """There is one query, or one for each document. `most_each` has a limit, or 0, for each of the two texts."""
        copies = len(documents) // len(queries)
        if self._has_pair_template or self._pooling.uses_chat_template:
            asked = (
                text for text in self._bounded(queries, fit, "query", "query", most_each[0]) for _ in range(copies)
            )
            rows = zip(asked, self._bounded(documents, fit, "document", "documents", most_each[1]), strict=True)
            yield from self._by_template(rows, _PAIR_ROLES, fit, prompt, "document {} with its query", "documents")
            return
        if not self._pooling.is_encoder:
            self._refuse_markup([*queries, *documents], fit)
        opening, middle, closing = self._around_pair
        own = len(opening) + len(middle) + len(closing)
        firsts = self._encode(queries, fit, prompt, "query", "query", most_each[0])
        seconds = self._encode(documents, fit, "", "document", "documents", most_each[1])
        pairs = zip((first for first in firsts for _ in range(copies)), seconds, strict=True)
        for index, (first, second) in enumerate(pairs):
            fit.check(own + len(first) + len(second), own, f"document {index} with its query", "documents")
            of_first, of_second = _share(len(first), len(second), fit.most - own)
            before = [*opening, *fit.keep(first, of_first), *middle]
            start = 0 if self._type_shift is None else len(before) + self._type_shift
            yield self._input([*before, *fit.keep(second, of_second), *closing], second_start=start)

    def is_framed(self, token_ids: list[int]) -> bool:
        """Whether the tokens begin and end with the special ones that the tokenizer puts around a text."""
        end = len(token_ids) - len(self.closing)
        opens = token_ids[: len(self.opening)] == self.opening
        return opens and end >= len(self.opening) and token_ids[end:] == self.closing

    def _input(self, token_ids: Sequence[int], first_position: int = 0, second_start: int = 0) -> PooledInput:
        end = len(token_ids)
        # A decoder's classifier reads the last token that is not padding, and the later ones change nothing.
        while end > 1 and token_ids[end - 1] == self._pooling.padding_token_id:
            end -= 1
        token_ids, last = token_ids[:end], max(0, end - 1)
        first_position = last if self._pooling.modes == ("lasttoken",) else min(first_position, last)
        return token_ids, Pool(first_position, second_start)

    def _encode(
        self, texts: Sequence[str], fit: Fit, prompt: str, noun: str, field: str, most_each: int
    ) -> Iterator[Sequence[int]]:
        controls, batch, size = self._tokenizer.controls, list[str](), 0
        has_markup = bool(prompt) and controls.are_spelled(prompt)
        for index, text in enumerate(texts):
            batch.append(self._clip(text, fit._replace(cuts=True) if most_each else fit, f"{noun} {index}", field))
            if (size := size + len(prompt) + len(batch[-1])) < _BATCH_CHARACTERS and index < len(texts) - 1:
                continue
            if has_markup:
                encoded = [self._after(prompt, each) for each in batch]
            else:
                encoded = controls.encode_plain([self._lower(prompt + each) for each in batch])
            yield from (fit.keep(each, most_each) if most_each else each for each in encoded)
            batch, size = [], 0

    def _after(self, prompt: str, text: str) -> list[int]:
        """The tokens of both as one text, in which only the prompt can spell a control token."""
        mark = secrets.token_hex(16)
        return self._tokenizer.controls.encode(prompt + mark, lambda masked: self._lower(masked.replace(mark, text)))

    def _clip(self, text: str, fit: Fit, what: str, field: str) -> str:
        """What cannot fit is not tokenised."""
        if len(text) > (most := fit.most * self._tokenizer.longest_token + _BATCH_CHARACTERS):
            if not fit.cuts:
                raise fit.too_long(what, f"{len(text):,} characters", field)
            text = text[-most:] if fit.cuts_left else text[:most]
        check_text(text)
        return text

    def _refuse_markup(self, texts: Iterable[str], fit: Fit) -> None:
        """vLLM's recipes have callers write the chat's markup into the texts. As plain text, it would spoil scores."""
        clipped = (self._clip(text, fit, "a text", "documents") for text in texts)
        if any(map(self._tokenizer.controls.are_spelled, clipped)):
            raise InvalidRequestError(
                "A query or a document spells a special token, and only a template may write one. Put this reranker's "
                "markup in a --chat-template that shows the roles query and document, and send the bare texts.",
                "documents",
            )

    def _by_template(
        self, rows: Iterable[Sequence[str]], roles: Sequence[str], fit: Fit, prompt: str, what: str, field: str
    ) -> Iterator[PooledInput]:
        """Each row has a text for each role. `what` names a row, with {} for its index."""

        def render(texts: Sequence[str]) -> list[int]:
            turns = [*[("system", prompt)] * bool(prompt), *zip(roles, texts, strict=True)]
            conversation = [{"role": role, "content": content} for role, content in turns]
            return self._tokenizer.encode_chat(self._tokenizer.apply_template({"conversation": conversation}))

        own = len(render([""] * len(roles)))
        for index, texts in enumerate(rows):
            token_ids, room = render(texts), fit.most - own
            fit.check(len(token_ids), own, what.format(index), field)
            # The texts are cut, and never the template's end, where the model answers. Tokens can merge at a cut.
            while len(token_ids) > fit.most:
                lengths = [len(self._tokenizer.encode(text, False)) for text in texts]
                counts = _share(lengths[0], lengths[1], room) if len(texts) == 2 else (room,)
                token_ids = render([self._cut(text, count, fit) for text, count in zip(texts, counts, strict=True)])
                room = max(0, room - (len(token_ids) - fit.most))
            yield self._input(token_ids)

    def _bounded(self, texts: Sequence[str], fit: Fit, noun: str, field: str, most_each: int) -> Iterator[str]:
        """For a template. A long query is cut once, so that it is not rendered whole with each document."""
        most = min(most_each or fit.most, fit.most) if fit.cuts else most_each
        for index, given in enumerate(texts):
            text = self._lower(self._clip(given, fit._replace(cuts=bool(most)), f"{noun} {index}", field))
            yield self._cut(text, most, fit) if most else text

    def _cut(self, text: str, count: int, fit: Fit) -> str:
        offsets = self._tokenizer.backend.encode_batch([text], add_special_tokens=False)[0].offsets
        if len(offsets) <= count or not count:
            return text if count else ""
        return text[offsets[-count - 1][1] :] if fit.cuts_left else text[: offsets[count][0]]


def _spans(encoding: Encoding) -> list[range]:
    """Where each of the texts is."""
    owners = encoding.sequence_ids
    return [range(at := owners.index(text), at + owners.count(text)) for text in (0, 1) if text in owners]


def _added(encoding: Encoding) -> list[list[int]]:
    """The tokens before, between and after the texts."""
    edges = [0, *(edge for span in _spans(encoding) for edge in (span.start, span.stop)), len(encoding.ids)]
    return [encoding.ids[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def _share(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each of two texts keeps, if the longer is cut first. It is transformers' rule for pairs."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
