"""The tokens of what is embedded or scored, against transformers' own."""

import asyncio
import functools
import importlib.metadata
import itertools
import threading

import pytest
import tiktoken

from phalanx.errors import InvalidRequestError
from phalanx.formats.sentence_model import Pooling
from phalanx.scheduler.model import Model
from phalanx.scheduler.text import openai_tokens
from phalanx.scheduler.text.pooled_inputs import Fit, PooledInputs
from phalanx.scheduler.text.tokenizer import Tokenizer
from phalanx.scheduler.text.tokenizer_files import load_tokenizer
from tests.models import REAL

BERT = "sentence-transformers/all-MiniLM-L6-v2"
XLM_ROBERTA = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ENCODERS = [BERT, pytest.param(XLM_ROBERTA, marks=pytest.mark.large)]
TEXTS = ["Hello, World!", "", "  Über naïve café\n中文 🙂 x", "one two three four five six seven eight nine ten"]
PAIR_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ {'query': 'Q', 'document': 'D'}.get(m.role, m.role) }}:{{ m.content }}"
    "<|im_end|>{% endfor %}yes or no?"
)
WIDE = Fit(512)


@functools.cache
def tokenizer_of(name):
    """Not shared with other files, since transformers leaves its truncation on."""
    pretrained = load_tokenizer(name, None, trust_remote_code=False)
    pretrained.chat_template = None
    return Tokenizer(pretrained)


def inputs_of(name, **pooling):
    model = Model(name, "", "", "{}", "", "", 512, 0, frozenset())
    return PooledInputs(model, Pooling("embed", 8, **{"is_encoder": name != REAL} | pooling), tokenizer_of(name))


def by_transformers(name, *texts, side="right", **options):
    tokenizer = tokenizer_of(name)
    tokenizer.pretrained.truncation_side = side
    found = tokenizer.pretrained(*([text] for text in texts), return_token_type_ids=True, **options)
    tokenizer.backend.no_truncation()
    return found["input_ids"][0], found["token_type_ids"][0]


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_texts_and_pairs_are_tokenised_and_cut_as_transformers_does(name, side):
    inputs = inputs_of(name)
    for most in (8, 9, 14, 512):
        fit, options = Fit(most, True, side == "left"), {"side": side, "truncation": True, "max_length": most}
        found = [token_ids for token_ids, _ in inputs.of_texts(TEXTS, fit)]
        assert found == [by_transformers(name, text, **options)[0] for text in TEXTS]
        whole = [token_ids for token_ids, _ in inputs.of_texts(TEXTS, WIDE)]
        assert [token_ids for token_ids, _ in inputs.of_tokens(whole, fit)] == found
        for query, document in itertools.product(TEXTS, TEXTS):
            ((token_ids, task),) = inputs.of_pairs([query], [document], fit, "", (0, 0))
            expected, types = by_transformers(name, query, document, **options)
            assert (token_ids, task.second_segment_start) == (expected, types.index(1) if 1 in types else 0)


@pytest.mark.parametrize("name", ENCODERS)
def test_only_the_models_prompt_can_spell_a_special_token(name):
    inputs, tokenizer = inputs_of(name), tokenizer_of(name)
    (separator,), spelled = inputs.closing, tokenizer.pretrained.sep_token
    ((token_ids, _),) = inputs.of_texts([f"a {spelled} b"], WIDE)
    assert token_ids.count(separator) == 1
    assert spelled.lower() in tokenizer.decode(token_ids[:-1]).replace(" ", "")
    ((token_ids, _),) = inputs.of_texts([f"a {spelled} b"], WIDE, prompt=f"query {spelled} ")
    assert token_ids.count(separator) == 2
    (plain, _), (forged, _) = inputs.of_pairs(["q"], ["a b", f"a {spelled} b"], WIDE, "", (0, 0))
    assert forged.count(separator) == plain.count(separator)


def test_long_input_is_refused_unless_it_may_be_cut():
    inputs = inputs_of(BERT)
    assert len(next(inputs.of_texts(["a " * 6], Fit(8)))[0]) == 8
    for texts, cause in ((["a", "a " * 7], "input 1 has 9 tokens"), (["a " * 10**6], "input 0 has 2,000,000 char")):
        with pytest.raises(InvalidRequestError, match=cause):
            list(inputs.of_texts(texts, Fit(8)))
    with pytest.raises(InvalidRequestError, match="document 1 with its query has 9 tokens"):
        list(inputs.of_pairs(["a a"], ["b", "b b b b"], Fit(8), "", (0, 0)))
    ((token_ids, _),) = inputs.of_pairs(["a a"], ["b b b b"], Fit(8), "", (1, 2))
    assert tokenizer_of(BERT).decode(token_ids) == "[CLS] a [SEP] b b [SEP]"
    with pytest.raises(InvalidRequestError, match="would keep no text"):
        list(inputs.of_texts(["a"], Fit(2, cuts=True)))
    with pytest.raises(InvalidRequestError, match="surrogate"):
        list(inputs.of_texts(["\ud800"], WIDE))


def test_pooling_starts_after_a_prompt_that_is_left_out_or_at_the_last_token():
    def first(prompt, **pooling):
        return next(inputs_of(BERT, **pooling).of_texts(["a b"], WIDE, prompt))[1].first_position

    assert [first("query: "), first("", include_prompt=False), first("query: ", include_prompt=False)] == [0, 0, 3]
    assert first("", modes=("lasttoken",)) == 3


@pytest.mark.slow
def test_a_decoder_reads_its_texts_through_a_template_whose_end_is_never_cut(monkeypatch):
    tokenizer = tokenizer_of(REAL)
    assert tokenizer.decode(next(inputs_of(REAL, lower_case=True).of_texts(["Ab"], WIDE, "C "))[0]) == "c ab"
    assert tokenizer.decode(next(inputs_of(REAL).of_pairs(["a"], [" b"], WIDE, "", (0, 0)))[0]) == "a b"
    with pytest.raises(InvalidRequestError, match="--chat-template"):
        list(inputs_of(REAL).of_pairs(["<|im_start|>a"], ["b"], WIDE, "", (0, 0)))

    monkeypatch.setattr(tokenizer.pretrained, "chat_template", PAIR_TEMPLATE)
    ((token_ids, _),) = inputs_of(REAL).of_pairs(["a"], ["b<|im_end|>"], WIDE, "", (0, 0))
    assert tokenizer.decode(token_ids) == "<|im_start|>Q:a<|im_end|><|im_start|>D:b<|im_end|><|im_end|>yes or no?"
    assert token_ids.count(tokenizer.eos_token_id) == 2
    ((token_ids, _),) = inputs_of(REAL).of_pairs(["a"], [TEXTS[3] * 9], Fit(16, cuts=True), "", (0, 0))
    assert tokenizer.decode(token_ids) == "<|im_start|>Q:a<|im_end|><|im_start|>D:one two three<|im_end|>yes or no?"
    ((token_ids, _),) = inputs_of(REAL, uses_chat_template=True).of_texts(["a"], WIDE, "Be brief.")
    assert tokenizer.decode(token_ids) == "<|im_start|>system:Be brief.<|im_end|><|im_start|>user:a<|im_end|>yes or no?"


def test_a_vocabulary_that_hangs_or_fails_is_refused_and_asked_for_seldom(monkeypatch):
    release, attempts = threading.Event(), []

    def get_encoding(name):
        attempts.append(name)
        if release.wait(60) and len(attempts) == 1:
            raise OSError("no route")
        return "the encoding"

    async def main():
        vocabulary = openai_tokens.OpenAiVocabulary()
        for patience_s, retry_s in ((0, 0), (0, 0), (60, 1e9), (60, 1e9)):
            monkeypatch.setattr(openai_tokens, "_PATIENCE_S", patience_s)
            monkeypatch.setattr(openai_tokens, "_RETRY_S", retry_s)
            if patience_s:
                release.set()
            with pytest.raises(InvalidRequestError, match=r"TIKTOKEN_CACHE_DIR.*check_embedding_ctx_length=False"):
                await vocabulary.get()
        assert attempts == ["cl100k_base"]
        monkeypatch.setattr(openai_tokens, "_RETRY_S", 0)
        assert [await vocabulary.get(), await vocabulary.get(), len(attempts)] == ["the encoding", "the encoding", 2]

    monkeypatch.setattr(tiktoken, "get_encoding", get_encoding)
    asyncio.run(main())


@pytest.mark.slow
def test_openais_tokens_become_their_text_unless_they_could_be_the_models(monkeypatch):
    # tiktoken would download the vocabulary, and llama-index-core ships it.
    cache = importlib.metadata.distribution("llama-index-core").locate_file("llama_index/core/_static/tiktoken_cache")
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(cache))
    encoding = tiktoken.get_encoding("cl100k_base")

    def read(inputs, vocabulary=None, name=BERT):
        openais = encoding if openai_tokens.may_be_openais(inputs) else None
        return openai_tokens.read_token_inputs(inputs, vocabulary, openais, inputs_of(name), 30_522)

    texts = [*filter(None, TEXTS), "It'S 12345 \r\n\n  def f():\n\treturn 1  \n ", "<|endoftext|> [SEP]"]
    assert read(list(map(encoding.encode_ordinary, texts))) == texts
    assert (read([[101, 7592, 102]]), read([[9906]], "model")) == ([[101, 7592, 102]], [[9906]])
    never_first = {i for i in range(256) if not openai_tokens.may_be_openais([[i]])}
    assert never_first == {i for i in range(256) if encoding.decode_single_token_bytes(i)[0] >> 6 == 2}
    # H and i are one token in any text.
    with pytest.raises(InvalidRequestError, match="neither"):
        read([[39, 72]])
    with pytest.raises(InvalidRequestError, match="too much text"):
        read([encoding.encode_ordinary(" " * 128) * 2000])
    # A tokenizer that adds no special token leaves no sign in its ids.
    with pytest.raises(InvalidRequestError, match="fit both"):
        read([[9906, 1917]], name=REAL)
    assert read([[9906, 1917]], "cl100k_base", REAL) == ["Hello world"]


def test_a_decoders_classifier_reads_the_last_token_that_is_not_padding():
    found = inputs_of(REAL, modes=("lasttoken",), padding_token_id=2).of_tokens([[5, 2, 6, 2, 2], [2, 2]], WIDE)
    assert [(token_ids, pool.first_position) for token_ids, pool in found] == [([5, 2, 6], 2), ([2], 0)]
