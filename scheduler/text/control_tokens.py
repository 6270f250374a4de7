"""A tokenizer's control tokens, and how to tokenise a prompt in which some of their spellings are only text."""

import re
import secrets
from collections.abc import Callable, Collection, Iterable

from tokenizers import AddedToken, models
from tokenizers import Tokenizer as Backend

_BRACKETED = re.compile(r"\s*([<\[◁⟨〈《【\uff5c].*\w.*[>\]▷⟩〉》】\uff5c]|<\|.+\|>)\s*", re.DOTALL)
"""DeepSeek's DSML token has full-width bars for brackets, and Gemma's quote token has no letters."""
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_HTML = re.compile(
    r"</?(a|b|i|u|s|em|strong|su[bp]|code|h[1-6]|blockquote|table|caption|t(head|body|foot|[rhd])|html|body|img|span|div"
    r"|ul|li|iframe|footer)>"
)
"""Gemma has these as added tokens, and learned them from ordinary text."""


class ControlTokens:
    """The special tokens, and the other added tokens that are markup, such as <think>. Safe in several threads."""

    def __init__(self, backend: Backend, template: str) -> None:
        added = backend.get_added_tokens_decoder()
        self.tokens = {token_id: token for token_id, token in added.items() if _is_control(token, template)}
        self.are_normalized = bool(backend.normalizer) and any(token.normalized for token in self.tokens.values())
        """Whether characters that only look like a token's can become that token."""
        self._model = backend.model
        self._unknown_id = _unknown_id(backend)
        # This one finds the added tokens as the real one does, and makes one token of all that lies between two.
        self._finder, self._found_ids = _sibling(backend, models.WordLevel({"": 0}, ""), added.items())
        # This one knows the control tokens only by names that no caller can guess.
        secret = secrets.token_hex(8)
        self._aliases = {token_id: f"<{secret}{token_id}>" for token_id in self.tokens}
        renamed = [(i, _renamed(token, self._aliases.get(i, token.content))) for i, token in added.items()]
        self._aliased, self._aliased_ids = _sibling(backend, backend.model, renamed)
        if backend.pre_tokenizer:
            self._aliased.pre_tokenizer = backend.pre_tokenizer
        self._unusual_ids = {*self._aliased_ids, *self.tokens}

    def agree(self, token_ids: Iterable[int], text: str) -> bool:
        """Whether the control tokens among those ids are just the ones that the text spells."""
        spelled = map(self._found_ids.get, self._finder.encode_batch_fast([text])[0].ids)
        return self._among(token_ids) == self._among(spelled)

    def encode(self, masked: str, unmask: Callable[[str], str]) -> list[int]:
        """The tokens of the unmasked text, whose only control tokens are those that the masked text spells.

        The text is tokenised in one piece, so prefix spaces and tokens that strip spaces behave as they always do.
        """
        found, parts, position = self._finder.encode_batch([masked])[0], [], 0
        for token_id, (start, stop) in zip(map(self._found_ids.get, found.ids), found.offsets, strict=True):
            if token_id in self.tokens:
                span, content, alias = masked[start:stop], self.tokens[token_id].content, self._aliases[token_id]
                parts += [masked[position:start], span.replace(content, alias, 1) if content in span else alias]
                position = stop
        return self.encode_plain([unmask("".join(parts) + masked[position:])])[0]

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        """The tokens of each text, with no control token among them, whatever the text spells."""
        found = (encoding.ids for encoding in self._aliased.encode_batch_fast(texts))
        return [ids if self._unusual_ids.isdisjoint(ids) else self._to_real(ids) for ids in found]

    def are_spelled(self, text: str) -> bool:
        return bool(self._among(map(self._found_ids.get, self._finder.encode_batch_fast([text])[0].ids)))

    def _to_real(self, aliased_ids: Iterable[int]) -> list[int]:
        token_ids = []
        for token_id in aliased_ids:
            if token_id in self._aliased_ids:
                token_ids.append(self._aliased_ids[token_id])
            elif token_id in self.tokens and token_id != self._unknown_id:
                # Some vocabularies also have the control token as an ordinary piece.
                letters = self._model.id_to_token(token_id)
                token_ids += [piece.id for letter in letters for piece in self._model.tokenize(letter)]
            else:
                token_ids.append(token_id)
        return token_ids

    def _among(self, token_ids: Iterable[int | None]) -> list[int | None]:
        """Without the token for unknown characters, which any text can bring about."""
        return [token_id for token_id in token_ids if token_id in self.tokens and token_id != self._unknown_id]


def _is_control(token: AddedToken, template: str) -> bool:
    content: str = token.content
    if not content.strip() or _BYTE.fullmatch(content):
        return False
    return token.special or bool(
        _BRACKETED.fullmatch(content) and (content in template or not _HTML.fullmatch(content))
    )


def _unknown_id(backend: Backend) -> int | None:
    """A Unigram model does not say which it is, and by custom it is <unk>."""
    name = getattr(backend.model, "unk_token", "<unk>")
    token_id: int | None = backend.token_to_id(name) if name else None
    return token_id


def _renamed(token: AddedToken, content: str) -> AddedToken:
    return AddedToken(**token.__getstate__() | {"content": content})


def _sibling(
    backend: Backend, model: models.Model, added: Collection[tuple[int, AddedToken]]
) -> tuple[Backend, dict[int, int]]:
    """A tokenizer with the same normaliser, and the real id of each of its added tokens. The model is not copied."""
    sibling = Backend(model)
    if backend.normalizer:
        sibling.normalizer = backend.normalizer
    sibling.add_tokens([token for _, token in added])
    real_ids = {token.content: token_id for token_id, token in added}
    return sibling, {own_id: real_ids[token.content] for own_id, token in sibling.get_added_tokens_decoder().items()}
