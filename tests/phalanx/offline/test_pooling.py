"""LLM.embed and LLM.score, and the client's calls under them."""

import asyncio

import numpy as np
import pytest

from phalanx import LLM, TokensPrompt
from phalanx.client import AsyncClient, Client
from phalanx.errors import InvalidRequestError
from phalanx.pooling_params import PoolingParams

pytestmark = pytest.mark.slow

DOCUMENTS = ["Bread is made from flour.", "A cat purrs when it is content."]


@pytest.fixture(scope="module")
def llm():
    with LLM("sentence-transformers/all-MiniLM-L6-v2", device="cpu", max_queued_requests=40) as llm:
        yield llm


def vectors(llm, prompts, **options):
    return [result.outputs.embedding for result in llm.embed(prompts, use_tqdm=False, **options)]


def test_results_keep_their_order_across_parcels_forms_and_settings(llm):
    texts = [f"Number {n}" for n in range(100)]
    token_ids = llm.get_tokenizer().encode(texts[40])
    params = [PoolingParams(dimensions=8 if n == 70 else None) for n in range(100)]
    prompts = [*texts[:40], TokensPrompt(prompt_token_ids=token_ids), *texts[41:]]
    results = llm.embed(prompts, pooling_params=params, use_tqdm=False)
    assert [result.prompt_token_ids for result in results] == llm.get_tokenizer()(texts).input_ids
    for n in (0, 31, 32, 40, 99):
        assert [results[n].outputs.embedding] == vectors(llm, texts[n])
    assert results[70].outputs.hidden_size == 8
    assert vectors(llm, []) == []


def test_a_long_prompt_is_named_or_cut(llm):
    prompts = ["word"] * 37 + ["word " * 300] + ["word"]
    with pytest.raises(ValueError, match=r"^Prompt 37: .*256 tokens"):
        vectors(llm, prompts)
    assert vectors(llm, prompts[37], truncate_prompt_tokens=-1) == vectors(llm, "word " * 254)
    assert vectors(llm, prompts[37], tokenization_kwargs={"truncation": True, "max_length": 3}) == vectors(llm, "word")


def test_scores_are_cosines_in_llm_and_in_both_clients(llm):
    query, *documents = np.array(vectors(llm, ["Why do cats purr?", *DOCUMENTS]))
    scores = [result.outputs.score for result in llm.score("Why do cats purr?", DOCUMENTS, use_tqdm=False)]
    assert scores == pytest.approx(documents @ query, abs=1e-6) and scores[1] > scores[0]
    access = {"address": llm._server.address, "api_key": llm._config.server.api_key[0]}
    with Client(**access) as client:
        assert [
            (each.index, each.score) for each in client.rerank("Why do cats purr?", DOCUMENTS, top_n=1).results
        ] == [(1, scores[1])]
        with pytest.raises(InvalidRequestError, match="dimensions is the string '8'"):
            client.embed("a", dimensions="8")
        with pytest.raises(InvalidRequestError, match="dimension"):
            client.embed("a", dimension=8)

    async def embed():
        async with AsyncClient(**access) as client:
            return await client.embed(np.array(DOCUMENTS))

    assert [list(each.values) for each in asyncio.run(embed()).embeddings] == vectors(llm, DOCUMENTS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.score(["a", "b"], ["c", "d", "e"]), "2 queries and 3 documents"),
        (lambda llm: llm.score("a", [[1, 2]]), "only text"),
        (lambda llm: llm.embed("a", pooling_params={"dimensions": 3}), "PoolingParams"),
        (lambda llm: llm.embed("a", tokenization_kwargs={"padding": True}), "padding"),
        (lambda llm: llm.embed(["a", "b"], truncate_prompt_tokens="3"), "truncate_prompt_tokens"),
        (lambda llm: llm.generate("a"), "embed"),
    ],
)
def test_a_wrong_call_is_refused(llm, call, message):
    with pytest.raises(ValueError, match=message):
        call(llm)
