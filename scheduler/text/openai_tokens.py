"""Reads the token ids that a client sends to /v1/embeddings, which may not be the model's.

In OpenAI's API they are cl100k_base's, and LangChain sends those by default to any server. In vLLM's they are the
model's own. Most ids exist in both vocabularies, so taking one kind for the other would give a wrong vector in silence.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from phalanx.errors import InvalidRequestError, first_line
from phalanx.host.logs import log
from phalanx.protos import MAX_MESSAGE_BYTES
from phalanx.scheduler.text.pooled_inputs import PooledInputs

if TYPE_CHECKING:
    from tiktoken import Encoding

TokenVocabulary = Literal["model", "cl100k_base"]

_SIZE = 100_256
_WITHIN_A_CHARACTER = frozenset((*range(94, 124), *range(222, 256)))
"""The tokens of the bytes 0x80 to 0xBF, with which no text begins. BERT's [CLS] has one of these ids."""
_MOST_TOKENS = 8192
"""In one input, as in OpenAI's API."""
_MOST_CHARACTERS = 16 * _MOST_TOKENS
_PATIENCE_S, _RETRY_S = 20, 60
_SEND_TEXT = "Send text, as LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False"


class OpenAiVocabulary:
    """Loads cl100k_base when it is first needed. tiktoken downloads it, with no timeout, unless its cache has it."""

    def __init__(self) -> None:
        self._encoding: Encoding | None = None
        self._is_over: asyncio.Event | None = None
        self._began_at = 0.0

    async def get(self) -> "Encoding":
        """All callers share one attempt and its deadline."""
        is_over = self._is_over
        if not is_over or (is_over.is_set() and not self._encoding and time.monotonic() - self._began_at > _RETRY_S):
            is_over = self._is_over = asyncio.Event()
            self._began_at, loop = time.monotonic(), asyncio.get_running_loop()
            threading.Thread(target=self._load, args=(loop, is_over), name="tiktoken", daemon=True).start()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._began_at + _PATIENCE_S - time.monotonic()):
                await is_over.wait()
        if not self._encoding:
            raise _refusal(
                "may be OpenAI's (cl100k_base), and this server has not been able to download that vocabulary or to "
                "find it in TIKTOKEN_CACHE_DIR"
            )
        return self._encoding

    def _load(self, loop: asyncio.AbstractEventLoop, is_over: asyncio.Event) -> None:
        try:
            import tiktoken

            self._encoding = tiktoken.get_encoding("cl100k_base")
        # Any of its libraries' errors means the same to a caller.
        except Exception as error:
            log.warning(f"Cannot get OpenAI's vocabulary; put it in TIKTOKEN_CACHE_DIR: {first_line(error)}")
        # The loop is closed if the server was stopped meanwhile.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(is_over.set)


def may_be_openais(inputs: Sequence[Sequence[int]]) -> bool:
    """As far as can be told without the vocabulary."""
    return all(
        0 < len(ids) <= _MOST_TOKENS and min(ids) >= 0 and max(ids) < _SIZE and ids[0] not in _WITHIN_A_CHARACTER
        for ids in inputs
    )


def read_token_inputs(
    inputs: Sequence[list[int]],
    vocabulary: TokenVocabulary | None,
    openais: "Encoding | None",
    own: PooledInputs,
    vocab_size: int,
) -> Sequence[list[int]] | list[str]:
    """The model's tokens, or the texts that OpenAI's spell. `openais` is None unless the ids `may_be_openais`.

    With no `vocabulary`, a reading is taken only if it is the one that fits every input.
    """
    if vocabulary == "model":
        return inputs
    are_own = not vocabulary and all(own.is_framed(ids) and max(ids, default=0) < vocab_size for ids in inputs)
    texts = _spelled(openais, inputs) if openais else None
    if are_own and texts is None:
        return inputs
    if texts is not None and not are_own:
        return texts
    if are_own:
        raise _refusal("fit both this model's vocabulary and OpenAI's (cl100k_base)")
    if vocabulary:
        raise _refusal("are not what cl100k_base makes of any text")
    raise _refusal("are neither this model's, with its special tokens, nor what OpenAI's cl100k_base makes of a text")


def _refusal(problem: str) -> InvalidRequestError:
    advice = f'{_SEND_TEXT}, or say whose they are with token_vocabulary: "model" or "cl100k_base"'
    return InvalidRequestError(f"The token ids in input {problem}. {advice}.", "input")


def _spelled(encoding: "Encoding", inputs: Sequence[list[int]]) -> list[str] | None:
    """None unless each text tokenises to the same ids again."""
    texts, characters = [], 0
    for token_ids in inputs:
        texts.append(text := encoding.decode(token_ids))
        # A token can spell 128 characters, so a small body could stand for far more text than a body can hold.
        characters += len(text)
        if len(text) > _MOST_CHARACTERS or characters > MAX_MESSAGE_BYTES:
            raise InvalidRequestError(f"The token ids in input spell too much text. {_SEND_TEXT}.", "input")
        if encoding.encode_ordinary(text) != token_ids:
            return None
    return texts
