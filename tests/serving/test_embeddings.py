"""Published encoders behind a server, against sentence-transformers."""

import importlib.metadata
import shutil

import httpx
import numpy as np
import pytest

from phalanx.client import AdminClient
from phalanx.errors import InvalidRequestError
from phalanx.formats.hub import fetch
from tests.serving.pooled import check_same_bits, vectors
from tests.shard.models.encoders.saved import save_encoder

pytestmark = pytest.mark.slow

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Berlin is well known for its museums.",
    "a",
    "  Über\tcafé NAÏVE 北京 🙂 don't\n",
    "The quick brown fox jumps over the lazy dog. " * 12,
]
TOO_LONG = "Each word of this text is one token. " * 70


@pytest.fixture(scope="module")
def peers():
    import sentence_transformers

    return sentence_transformers


def scores(client, texts, **options):
    return np.array([each.score for each in client.score(QUERY, texts, **options).scores], np.float32)


def test_embeddings_on_two_shards_with_the_usual_clients(deployment, peers, monkeypatch):
    import openai
    from langchain_openai import OpenAIEmbeddings

    # tiktoken would download its vocabulary, and llama-index-core ships it.
    cache = importlib.metadata.distribution("llama-index-core").locate_file("llama_index/core/_static/tiktoken_cache")
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(cache))
    deployment.environment["TIKTOKEN_CACHE_DIR"] = str(cache)
    server = deployment.serve(EMBEDDER, "-tp", 2)
    expected = peers.SentenceTransformer(EMBEDDER, device="cpu").encode([*TEXTS, TOO_LONG])
    server.wait_serving()
    with server.client() as client:
        alone = check_same_bits(TEXTS, 80, deployment, server, client, vectors)
        np.testing.assert_allclose(alone, expected[:-1], atol=1e-5, rtol=0)
        with pytest.raises(InvalidRequestError, match="256"):
            client.embed(TOO_LONG)
        np.testing.assert_allclose(vectors(client, TOO_LONG, truncate_prompt_tokens=-1), expected[-1:], atol=1e-5)

    address = {"base_url": f"http://{server.address('http')}/v1", "api_key": "unused"}
    with openai.OpenAI(**address) as sdk:
        found = sdk.embeddings.create(model=EMBEDDER, input=TEXTS)
    np.testing.assert_array_equal(np.array([each.embedding for each in found.data], np.float32), alone)
    np.testing.assert_allclose(OpenAIEmbeddings(model=EMBEDDER, **address).embed_documents(TEXTS), alone, atol=1e-6)


def test_reranking(deployment, peers):
    server = deployment.serve(RERANKER)
    expected = peers.CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in (*TEXTS, TOO_LONG)])
    server.wait_serving()
    with server.client() as client:
        found = scores(client, [*TEXTS, TOO_LONG], truncate_prompt_tokens=-1)
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
        np.testing.assert_array_equal(np.concatenate([scores(client, [text]) for text in TEXTS]), found[:-1])
    body = {"query": QUERY, "documents": TEXTS[::-1], "top_n": 2}
    ranked = httpx.post(f"http://{server.address('http')}/v1/rerank", json=body, timeout=120).json()["results"]
    assert [(each["index"], np.float32(each["relevance_score"])) for each in ranked] == [(4, found[0]), (3, found[1])]


@pytest.mark.large
@pytest.mark.parametrize("model", [EMBEDDER, RERANKER, "intfloat/e5-small-v2", MULTILINGUAL])
def test_one_and_two_shards_give_the_same_bits(deployment, peers, model):
    if model == RERANKER:
        call, expected = scores, peers.CrossEncoder(model, device="cpu").predict([(QUERY, text) for text in TEXTS])
    else:
        call, expected = vectors, peers.SentenceTransformer(model, device="cpu").encode(TEXTS)

    def cut(client, texts):
        return call(client, texts, truncate_prompt_tokens=-1)

    (one := deployment.serve(model)).wait_serving()
    with one.client() as client:
        np.testing.assert_allclose(found := cut(client, TEXTS), expected, atol=1e-4, rtol=0)
    (two := deployment.serve(model, "-tp", 2)).wait_serving()
    with two.client() as client:
        np.testing.assert_array_equal(check_same_bits(TEXTS, 80, deployment, two, client, cut), found)


@pytest.mark.large
def test_an_xlm_roberta_reranker_behind_a_gateway_takes_new_weights_and_sleeps(deployment, peers, tmp_path):
    def save(folder, spread):
        """Random weights, with XLM-RoBERTa's real tokenizer."""
        sizes = {"vocab_size": 250_002, "hidden_size": 16, "max_position_embeddings": 258, "type_vocab_size": 1}
        save_encoder(folder, "XLMRobertaForSequenceClassification", num_labels=1, initializer_range=spread, **sizes)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(fetch(MULTILINGUAL, None, name), folder)
        return peers.CrossEncoder(str(folder), device="cpu").predict([(QUERY, text) for text in TEXTS])

    before, after = save(tmp_path / "before", 0.3), save(tmp_path / "after", 0.4)
    assert np.abs(before - after).max() > 0.01
    server = deployment.serve(tmp_path / "before", "--admin-key", key := "an-admin-key-for-this-test")
    server.wait_serving()
    gateway = deployment.gateway([server.address("grpc")])
    gateway.wait_status(lambda status: status["state"] == "serving", "a replica")
    with gateway.client() as client:
        np.testing.assert_allclose(scores(client, TEXTS), before, atol=1e-5, rtol=0)
    with server.client() as client, AdminClient(server.address("grpc"), admin_key=key) as admin:
        admin.update_weights(tmp_path / "after")
        np.testing.assert_allclose(found := scores(client, TEXTS), after, atol=1e-5, rtol=0)
        admin.sleep()
        admin.wake_up()
        np.testing.assert_array_equal(scores(client, TEXTS), found)
