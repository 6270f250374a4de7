"""What each API makes of the vectors that it is given."""

import contextlib
import math
import time

import grpc
import jsonschema_rs
import numpy as np
import pytest
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc

from phalanx.client import Client
from phalanx.errors import InvalidRequestError
from phalanx.formats.sentence_model import Pooling
from tests.scheduler.api.http.calls import COMPLETIONS, ask, begin, refusal, sdk
from tests.scheduler.api.made_up_door import CONTEXT, MadeUpDoor, made_up, serve, tokenizer

pytestmark = pytest.mark.slow

EMBEDDINGS, RERANK, SCORE = "/v1/embeddings", "/v1/rerank", "/v1/score"
TEXTS = ["one", "two words", "", "and three more"]
EMBEDS = Pooling("embed", 8, is_encoder=True, normalize=True, prompts={"query": "query: "})


def raw(*texts, width=8):
    return np.array(made_up(tokenizer().backend.encode(*texts).ids, width))


def unit(vector):
    return vector / np.linalg.norm(vector)


def answer(server, path, **body):
    """Checked against the schema that the server gives for it."""
    document, (status, reply) = ask(server, "/openapi.json")[1], ask(server, path, body)
    assert status == 200, reply
    shape = document["paths"][path]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    jsonschema_rs.validate(shape | {"components": document["components"]}, reply)
    return reply


def test_every_api_gives_the_same_embeddings_and_refuses_what_it_cannot_honour():
    door = MadeUpDoor(EMBEDS)

    def check(server):
        def embed(**body):
            return [each["embedding"] for each in answer(server, EMBEDDINGS, **body)["data"]]

        vectors = embed(input=TEXTS)
        np.testing.assert_allclose(vectors, [unit(raw(text)) for text in TEXTS], atol=1e-7)
        with sdk(server) as client:
            reply = client.embeddings.create(model="m", input=TEXTS)
        assert ([each.embedding for each in reply.data], reply.usage.prompt_tokens) == (vectors, 14)
        token_ids = tokenizer().encode("one")
        assert embed(input="one") == embed(input=token_ids) == embed(input=[token_ids]) == vectors[:1]
        assert embed(input="one", normalize=False) == embed(input="one", use_activation=False) == [list(raw("one"))]
        np.testing.assert_allclose(embed(input="one", dimensions=3), [unit(raw("one")[:3])], atol=1e-7)
        assert embed(input="one", prompt_name="query") == embed(input="query: one")
        assert embed(input="one " * 99, truncate_prompt_tokens=-1) == embed(input="one " * (CONTEXT - 2))
        (score,) = answer(server, SCORE, text_1="one", text_2="two words")["data"]
        assert score["score"] == pytest.approx(unit(raw("query: one")) @ unit(raw("two words")), abs=1e-7)

        with Client(server.address("grpc")) as client:
            response = client.embed(TEXTS, cache_salt="salt", priority=3)
            assert ([list(each.values) for each in response.embeddings], response.weights_id) == (vectors, "new")
            assert (door.submitted[-1].sampling.cache_salt, door.submitted[-1].sampling.priority) == ("salt", 3)
            assert list(client.embed([token_ids], normalize=False).embeddings[0].values) == list(raw("one"))
            assert (client.model_info().task, client.model_info().prompt_names) == ("embed", ["query"])
            with pytest.raises(InvalidRequestError, match="input 0 has 101 tokens"):
                client.embed("one " * 99)
        with grpc.insecure_channel(server.address("grpc"), [("grpc.enable_http_proxy", 0)]) as channel:
            request = vllm_engine_pb2.EmbedRequest(tokenized={"input_ids": token_ids})
            assert list(vllm_engine_pb2_grpc.VllmEngineStub(channel).Embed(request).embedding) == vectors[0]

        for body, param, cause in [
            ({"input": ["a", "a " * 31]}, "input", "input 1 has 33 tokens (context_length_exceeded)"),
            ({"input": []}, "input", "The number of inputs is 0"),
            ({"input": ["a"] * 9}, "input", "--max-queued-requests"),
            ({"input": [[]], "token_vocabulary": "model"}, "input", "no tokens"),
            ({"input": [101, -1, 102]}, "input", "from 0 to 30521"),
            ({"input": [101, 2**70, 102]}, "input", "neither"),
            ({"dimensions": 9}, "dimensions", "from 1 to 8"),
            ({"prompt_name": "passage"}, "prompt_name", "it has query"),
            ({"truncate_prompt_tokens": 33}, "truncate_prompt_tokens", "1 to 32"),
            ({"embed_dtype": "float16"}, "embed_dtype", "not supported"),
        ]:
            status, reply = ask(server, EMBEDDINGS, {"input": "a"} | body)
            assert (status, reply["error"]["param"], cause in reply["error"]["message"]) == (400, param, True), reply
        assert "400 This model gives embeddings" in refusal(server, COMPLETIONS, {"prompt": "a"})

        door.answers = False
        with contextlib.closing(begin(server, EMBEDDINGS, {"input": TEXTS})):
            while len(door.open) < len(TEXTS):
                time.sleep(0.005)

    counters = serve(door, check, max_queued_requests=8)
    assert (counters.requests["openai", "cancelled"], counters.requests["grpc", "ok"]) == (1, 2)
    assert counters.prompt_tokens == sum(len(request.prompt) for request in door.submitted[: -len(TEXTS)])


def test_every_api_gives_the_same_scores_and_order():
    def check(server):
        logits = [raw("why", text, width=1)[0] for text in TEXTS if text]
        documents = list(filter(None, TEXTS))
        scores = [each["score"] for each in answer(server, SCORE, queries="why", documents=documents)["data"]]
        assert scores == pytest.approx([1 / (1 + math.exp(-logit)) for logit in logits], abs=1e-7)
        bare = answer(server, SCORE, text_1=["why"] * 3, text_2=documents, use_activation=False)
        assert [each["score"] for each in bare["data"]] == logits

        order = sorted(range(3), key=scores.__getitem__, reverse=True)
        results = [{"index": i, "relevance_score": scores[i], "document": {"text": documents[i]}} for i in order]
        assert answer(server, RERANK, query="why", documents=documents)["results"] == results
        for path in ("/rerank", "/v2/rerank"):
            body = {"query": "why", "documents": [{"text": text} for text in documents], "top_n": 2}
            assert ask(server, path, body)[1]["results"] == results[:2]
        tied = answer(server, RERANK, query="why", documents=["a"] * 3, return_documents=False)["results"]
        assert [(each["index"], "document" in each) for each in tied] == [(0, False), (1, False), (2, False)]
        with Client(server.address("grpc")) as client:
            assert [each.score for each in client.score("why", documents).scores] == scores
            assert [each.index for each in client.rerank("why", documents, top_n=2).results] == order[:2]

        error = ask(server, "/score", {"text_1": ["a", "b"], "text_2": documents})[1]["error"]
        assert (error["param"], error["message"][:26]) == ("text_1", "The number of queries is 2")
        assert "400 Set queries and documents" in refusal(server, SCORE, {"text_1": "a", "documents": "b"})
        assert "400 This model scores" in refusal(server, EMBEDDINGS, {"input": "a"})

    serve(MadeUpDoor(Pooling("score", 1, is_encoder=True, activation="sigmoid")), check)
