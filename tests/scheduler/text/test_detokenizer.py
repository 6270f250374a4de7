import random

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from phalanx.errors import OverloadedError
from phalanx.scheduler.engine.engine import Token
from phalanx.scheduler.frontend.output import Output
from phalanx.scheduler.request import Limits, new_request
from phalanx.scheduler.sampling import Sampling
from phalanx.scheduler.text.detokenizer import Detokenizer
from phalanx.scheduler.text.replies.stops import StopStrings
from phalanx.scheduler.text.tokenizer import Tokenizer
from tests.models import REAL

PIECES = ["the", " the", " ", "  ", "\n", "é", "今天", "🐢", "👩‍👩‍👧", "a", ".", "naïve"]


def sentencepiece_like():
    """As Llama 2's: it falls back to bytes, and strips the space at the start of whatever it decodes."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "h", "e", "th", "the", "▁the"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the")]
    tokenizer = Backend(models.BPE({token: n for n, token in enumerate(tokens)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer(AutoTokenizer.from_pretrained(REAL))


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_text_comes_out_whole_and_in_whole_characters(byte_level, kind):
    text, rng = byte_level if kind == "byte-level" else Tokenizer(sentencepiece_like()), random.Random(0)
    for _ in range(300):
        prompt, output = ("".join(rng.choices(PIECES, k=rng.randint(1, 12))) for _ in range(2))
        detokenizer, given = Detokenizer(text, text.encode("x" + prompt), text.special_ids), ""
        for token_id in text.encode(output):
            given += detokenizer.add(min(text.special_ids)) if rng.random() < 0.1 else ""
            given += detokenizer.add(token_id)
            assert output.startswith(given)
        assert given == output


def test_any_tokens_give_what_decoding_them_at_once_gives(byte_level):
    rng = random.Random(1)
    for _ in range(300):
        token_ids = [rng.randrange(rng.choice([300, 49152])) for _ in range(30)]
        detokenizer = Detokenizer(byte_level, byte_level.encode("Hi"), byte_level.special_ids)
        whole = byte_level.backend.decode(token_ids, skip_special_tokens=True)
        assert "".join(map(detokenizer.add, token_ids)) == whole.rstrip("\ufffd")


def test_a_stream_of_any_tokens_is_their_text_up_to_the_first_stop(byte_level):
    rng, limits = random.Random(3), Limits(99, 49152, frozenset())
    for _ in range(500):
        token_ids = [rng.randrange(rng.choice([300, 49152])) for _ in range(20)]
        skip, keep = rng.random() < 0.5, rng.random() < 0.5
        whole = byte_level.backend.decode(token_ids, skip_special_tokens=skip).rstrip("\ufffd")
        start = rng.randrange(len(whole))
        stop = whole[start : start + rng.randint(1, 12)] + rng.choice(("", "", "never"))
        sampling = Sampling(stop=[stop], skip_special_tokens=skip, include_stop_str_in_output=keep)
        request = new_request("", byte_level.encode("Hi"), sampling, limits)
        completion, streamed = Output(0, request, byte_level, None), ""
        for count, token_id in enumerate(token_ids, start=1):
            finish_reason = completion.add(Token(token_id, None, "length" if count == 20 else ""))
            if finish_reason or rng.random() < 0.5:
                streamed += (delta := completion.take()).text
            if finish_reason:
                break
        before, found, _ = whole.partition(stop)
        assert (streamed, delta.stop_reason) == (before + found * keep, found or None)


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_tokens_that_come_together_give_what_they_give_one_by_one(byte_level, kind):
    text, rng = byte_level if kind == "byte-level" else Tokenizer(sentencepiece_like()), random.Random(4)
    stopped = 0
    for _ in range(300):
        token_ids = text.encode("".join(rng.choices(PIECES, k=20)))
        token_ids.insert(rng.randrange(len(token_ids)), rng.choice([min(text.special_ids), rng.randrange(256)]))
        sampling = Sampling(stop=rng.choice([(), ["a.", "the the"]]), min_tokens=rng.choice([0, 9]))
        request = new_request("", text.encode("x"), sampling, Limits(999, 49152, frozenset()))
        singly, together = (Output(0, request, text, None) for _ in range(2))
        while token_ids:
            run, token_ids = token_ids[: (size := rng.randint(1, 8))], token_ids[size:]
            count, expected = together.extend(run), ""
            for token_id in run[: count or None]:
                singly.add(Token(token_id, None, ""))
                expected += (last := singly.take()).text
            delta = together.take()
            assert (delta.text, delta.token_ids) == (expected, run[: count or None])
            assert (delta.finish_reason, delta.completion_tokens) == (last.finish_reason, last.completion_tokens)
            if count:
                stopped += 1
                break
    assert stopped > 10


def test_a_text_is_not_tokenised_if_that_would_use_up_the_memory(byte_level, monkeypatch):
    monkeypatch.setattr("phalanx.scheduler.text.tokenizer.available_memory", lambda: 1 << 30)
    with pytest.raises(OverloadedError, match="8,000,000 bytes"):
        byte_level.encode("é" * 4_000_000)


def test_endless_invalid_bytes_are_not_held_for_ever(byte_level):
    detokenizer = Detokenizer(byte_level, [100], frozenset())
    invalid = byte_level.backend.token_to_id("¢")
    assert len("".join(detokenizer.add(invalid) for _ in range(500))) > 400


def test_stop_strings_cut_at_the_first_match_and_leak_nothing():
    rng = random.Random(2)
    for _ in range(2000):
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(rng.randint(1, 3))]
        matcher, seen, given = StopStrings(stops), "", ""
        for _ in range(8):
            seen += (piece := "".join(rng.choices("abc", k=rng.randint(0, 3))))
            given += matcher.add(piece)
            if matcher.found:
                break
        matches = [seen.index(stop) for stop in stops if stop in seen]
        assert (matcher.found in stops) == bool(matches)
        assert given + matcher.held == seen[: min(matches, default=None)]
