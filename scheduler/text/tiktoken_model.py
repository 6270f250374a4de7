"""Builds Kimi's tokenizer from its tiktoken.model, without the code that comes with it."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from phalanx.errors import ConfigError

_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER, _LOWER = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
WORDS = "|".join(
    (
        r"\p{Han}+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    )
)
"""How Kimi cuts text before any merge. The file does not say, so it serves no other model."""
_LONG_RUNS = "|".join(rf"(?:\G|(?<!{kind})){kind}{{25000}}(?={kind})" for kind in (r"\S", r"\s"))
"""Before that, a run of white space, or of anything else, is cut after each 25,000 characters."""
_RESERVED = 256
"""The control tokens, which follow the file's tokens."""


def is_kimi(settings: Mapping[str, Any]) -> bool:
    """`settings` is the tokenizer_config.json."""
    return "tokenization_kimi.TikTokenTokenizer" in str(settings.get("auto_map"))


def convert(path: Path, settings: Mapping[str, Any]) -> Tokenizer:
    vocabulary = _read(path)
    # tiktoken joins the two neighbours that make the token of the lowest rank, however they divide it.
    cuts = ((token[:cut], token[cut:]) for token in vocabulary for cut in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    to_runs = pre_tokenizers.Split(Regex(_LONG_RUNS), "merged_with_previous")
    to_words = pre_tokenizers.Split(Regex(WORDS), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([to_runs, to_words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()

    named = {int(token_id): token for token_id, token in (settings.get("added_tokens_decoder") or {}).items()}
    reserved = range(len(vocabulary), len(vocabulary) + _RESERVED)
    controls = [named.get(token_id, {"content": f"<|reserved_token_{token_id}|>"}) for token_id in reserved]
    tokenizer.add_tokens([AddedToken(t["content"], normalized=False, special=t.get("special", True)) for t in controls])
    for token_id, token in named.items():
        if tokenizer.token_to_id(token["content"]) != token_id:
            raise ConfigError(
                f"tokenizer_config.json gives {token['content']} the id {token_id}, which does not fit the "
                f"{len(vocabulary):,} tokens of {path}; download both again."
            )
    return tokenizer


def _read(path: Path) -> dict[str, int]:
    """Each token in the byte-level alphabet, in order of rank. A line has a token in base 64, and its rank."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    alphabet = bytes_to_unicode()
    try:
        lines = (line.split() for line in path.read_bytes().splitlines() if line.strip())
        ranked = sorted((int(rank), base64.b64decode(token, validate=True)) for token, rank in lines)
    except ValueError:
        ranked = []
    vocabulary = {token.decode("latin-1").translate(alphabet): rank for rank, token in ranked}
    if list(vocabulary.values()) != list(range(len(ranked))) or not vocabulary.keys() >= set(alphabet.values()):
        raise ConfigError(f"{path} is incomplete, or not a tiktoken vocabulary; download it again.")
    return vocabulary
