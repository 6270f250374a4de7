"""Reads the token ids that a client sends to /v1/embeddings, which may not be the model's.

In OpenAI's API they are cl100k_base's, and LangChain sends those by default to any server. In vLLM's they are the
model's own. Most ids exist in both vocabularies, so taking one kind for the other would give a wrong vector in silence.
"""

import functools
import hashlib
import os
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from tokenizers import Tokenizer as Backend

from phalanx.errors import InvalidRequestError
from phalanx.scheduler.text import tiktoken_model
from phalanx.scheduler.text.pooled_inputs import PooledInputs

TokenVocabulary = Literal["model", "cl100k_base"]

_SIZE = 100_256
_CACHED_AS = "9b5ad71b2ce5302211f9c61530b329a4922fc6a4"
"""tiktoken's name for the file in its cache."""
_SHA256 = "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7"
_BYTES = 1_681_126
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s+\z|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WITHIN_A_CHARACTER = frozenset((*range(94, 124), *range(222, 256)))
"""The tokens of the bytes 0x80 to 0xBF, with which no text begins."""
_SEND_TEXT = "Send text, as LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False"
_loading = threading.Lock()


def read_token_inputs(
    inputs: Sequence[list[int]], vocabulary: TokenVocabulary | None, own: PooledInputs, vocab_size: int
) -> Sequence[list[int]] | list[str]:
    """The model's tokens, or the texts that OpenAI's spell. It blocks.

    With no `vocabulary`, a reading is taken only if it is the one that fits every input.
    """
    if vocabulary == "model":
        return inputs
    are_own = not vocabulary and all(own.is_framed(ids) and max(ids, default=0) < vocab_size for ids in inputs)
    texts = None
    if all(ids and min(ids) >= 0 and max(ids) < _SIZE and ids[0] not in _WITHIN_A_CHARACTER for ids in inputs):
        if not (backend := _find_vocabulary()):
            raise _refusal(
                "may be OpenAI's (cl100k_base), and this server lacks that vocabulary, which it looks for in "
                "tiktoken's cache (TIKTOKEN_CACHE_DIR)"
            )
        texts = _spelled(backend, inputs)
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


def _spelled(backend: Backend, inputs: Sequence[list[int]]) -> list[str] | None:
    """None unless each text tokenises to the same ids again."""
    texts = []
    for token_ids in inputs:
        (text,) = backend.decode_batch([token_ids])
        if backend.encode_batch_fast([text])[0].ids != token_ids:
            return None
        texts.append(text)
    return texts


def _find_vocabulary() -> Backend | None:
    """Nothing is downloaded. A client on this machine may write the file at any time, so its absence is not cached."""
    usual = os.environ.get("DATA_GYM_CACHE_DIR", os.path.join(tempfile.gettempdir(), "data-gym-cache"))
    with _loading:
        try:
            return _load(Path(os.environ.get("TIKTOKEN_CACHE_DIR", usual), _CACHED_AS))
        except OSError:
            return None


@functools.cache
def _load(path: Path) -> Backend:
    # Any user can write to the usual folder, so the file may be a pipe, or have other contents.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        contents = file.read(_BYTES) or b""
    if hashlib.sha256(contents).hexdigest() != _SHA256:
        raise OSError(f"{path} is not cl100k_base.")
    return tiktoken_model.from_ranks(tiktoken_model.read_ranks(contents, path), _WORDS)
