"""Tokens' bytes and offsets, and scores that JSON cannot hold."""

import math

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from phalanx.protos.shard_pb2 import Logprobs
from phalanx.scheduler.api.http.encoding import encode, encode_large
from phalanx.scheduler.api.http.openai.logprobs import Pieces, Scores
from phalanx.scheduler.text.tokenizer import Tokenizer
from tests.models import real_folder

SENTENCE = "a café 😀是 \ufffd\n a"


def text_for(tokenizer):
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>"))


def byte_level():
    return text_for(Backend.from_file(str(real_folder() / "tokenizer.json")))


def byte_fallback():
    """Like Llama 2's."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "é", "▁a"]
    tokenizer = Backend(models.BPE({name: i for i, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return text_for(tokenizer)


@pytest.mark.parametrize(("make", "added"), [(byte_level, ""), (byte_fallback, " ")])
def test_the_bytes_of_tokens_join_into_their_text(make, added):
    text = make()
    pieces, token_ids = Pieces(text), text.encode(SENTENCE)
    assert b"".join(pieces.get(i).data for i in token_ids) == (added + SENTENCE).encode()
    offsets = Scores(pieces, as_ids=False).prompt_offsets([text.pretrained.bos_token_id, *token_ids], SENTENCE)
    assert (offsets[:3], SENTENCE[offsets[-1] :]) == ([0, 0, 1], " a")


@pytest.mark.parametrize("value", [-math.inf, math.nan])
def test_what_json_cannot_hold_is_minus_9999(value):
    scores = Scores(Pieces(byte_fallback()), as_ids=True)
    entry = Logprobs(logprob=value, rank=2, top_token_ids=[66], top_logprobs=[value])
    assert scores.for_completion([65], [entry], [0], 1)["top_logprobs"] == [
        {"token_id:65": -9999, "token_id:66": -9999}
    ]
    for written in (scores.for_chat([65], [entry]), scores.for_prompt([1, 65], [entry], 1)):
        assert encode(written).count("-9999") == 2


@pytest.mark.parametrize("length", [0, 256, 257, 512, 513])
def test_a_large_value_is_encoded_like_any_other(length):
    value = {"a": {"é": [{"b": i} for i in range(length)]}, "c": {}, "d": None}
    assert encode_large(value) == encode(value)
