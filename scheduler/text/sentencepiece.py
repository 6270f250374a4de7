"""Builds a tokenizer from a SentencePiece tokenizer.model, without the code that may come with it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from phalanx.errors import ConfigError

_SPACE = "▁"
_TOKEN_OPTIONS = ("lstrip", "rstrip", "single_word", "special")


def convert(path: Path, settings: Mapping[str, Any]) -> Tokenizer:
    """`settings` is the tokenizer_config.json."""
    from transformers.tokenization_utils_base import generate_merges

    model = _parse(path)
    kinds, added = model.SentencePiece, {int(i): t for i, t in (settings.get("added_tokens_decoder") or {}).items()}
    # InternLM2's chat tokens take over the ids of spare pieces.
    names = [added[i]["content"] if i in added else piece.piece for i, piece in enumerate(model.pieces)]
    own = [piece for i, piece in enumerate(model.pieces) if i not in added]
    scores = {piece.piece: piece.score for piece in own if piece.type == kinds.NORMAL}
    vocabulary = {name: i for i, name in enumerate(names)}
    merges = generate_merges({name: vocabulary[name] for name in scores}, scores)
    # These are cut out of the text before any merge, the longest first.
    whole = sorted((piece.piece for piece in own if piece.type == kinds.USER_DEFINED), key=len, reverse=True)
    trainer, rules = model.trainer_spec, model.normalizer_spec
    options = {"fuse_unk": True, "byte_fallback": trainer.byte_fallback, "ignore_merges": bool(whole)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=names[trainer.unk_id], **options))

    cleaning: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    splitting: list[Any] = []
    decoding: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if rules.remove_extra_whitespaces:
        cleaning.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if rules.add_dummy_prefix and settings.get("add_prefix_space") is not False:
        decoding.append(decoders.Strip(" ", 1))
        # This is transformers' word for whether text that follows a special token gets the space too.
        if settings.get("legacy") is False:
            splitting.append(pre_tokenizers.Metaspace(_SPACE, "first", split=False))
        else:
            cleaning.append(normalizers.Prepend(_SPACE))
    if whole:
        splitting.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, whole))), "isolated"))
    tokenizer.normalizer = normalizers.Sequence([*cleaning, normalizers.Replace(" ", _SPACE)])
    if splitting:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitting)
    tokenizer.decoder = decoders.Sequence(decoding)

    controls = [piece.piece for piece in own if piece.type in (kinds.CONTROL, kinds.UNKNOWN)]
    tokenizer.add_special_tokens([AddedToken(name, normalized=False, special=True) for name in controls])
    for token_id, token in sorted(added.items()):
        flags = {key: token[key] for key in _TOKEN_OPTIONS if key in token}
        tokenizer.add_tokens([AddedToken(token["content"], normalized=False, **flags)])
        if tokenizer.token_to_id(token["content"]) != token_id:
            raise ConfigError(f"tokenizer_config.json gives {token['content']} the id {token_id}, which {path} cannot.")

    def ends(which: str, default: bool, token_id: int) -> list[str]:
        token = settings.get(f"{which}_token") or names[token_id]
        wanted = settings.get(f"add_{which}_token", default)
        return [token if isinstance(token, str) else token["content"]] if wanted else []

    before, after = ends("bos", trainer.bos_id >= 0, trainer.bos_id), ends("eos", False, trainer.eos_id)
    specials = [(name, tokenizer.token_to_id(name)) for name in {*before, *after}]
    tokenizer.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=specials)
    return tokenizer


def _parse(path: Path) -> Any:
    from transformers.convert_slow_tokenizer import import_protobuf

    model = import_protobuf().ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError:
        model.Clear()
    # It follows the pieces, so a file that was cut between two of them lacks it.
    if not model.HasField("normalizer_spec"):
        raise ConfigError(f"{path} is incomplete, or not a SentencePiece model; download it again.")
    if model.trainer_spec.model_type != model.trainer_spec.BPE or model.trainer_spec.treat_whitespace_as_suffix:
        raise ConfigError(f"{path} is not SentencePiece's usual BPE; the model needs a tokenizer.json.")
    return model
