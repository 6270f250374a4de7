"""Decoders that give vectors and scores behind a server, against sentence-transformers."""

import numpy as np
import pytest
import torch

from phalanx.client import AdminClient
from tests.models import save_tiny
from tests.serving.pooled import check_same_bits, vectors

pytestmark = pytest.mark.slow

TEXTS = ["a", "Berlin is well known for its museums.", "Berlin is well known for its museums, and its lakes. " * 3]
SHORT_STEPS = "--max-num-batched-tokens", 48, "--max-model-len", 256, "--dtype", "float32"
"""The last text takes four steps."""


def scores(client, texts):
    return np.array([each.score for each in client.score("Where?", texts).scores], np.float32)


def save_decoder(folder):
    from transformers import AutoTokenizer

    model = save_tiny(folder, "qwen3", num_hidden_layers=2, head_dim=16, pad_token_id=256)
    AutoTokenizer.from_pretrained(folder, pad_token="<end>").save_pretrained(folder)
    return model


def new_embedder(folder, modes):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    save_decoder(folder)
    modules = [Transformer(str(folder), max_seq_length=256), Pooling(96, modes, include_prompt=False)]
    modules += [Dense(96 * len(modes), 40, use_residual=True), Dense(40, 24, activation_function=None), Normalize()]
    prompts = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
    return SentenceTransformer(modules=modules, device="cpu", **prompts).float()


@pytest.mark.parametrize(
    ("modes", "shards"),
    [
        (("mean", "max"), 1),
        pytest.param(("lasttoken",), 3, marks=pytest.mark.large),
        pytest.param(("weightedmean", "cls"), 2, marks=pytest.mark.large),
    ],
)
def test_embeddings_keep_their_bits_and_follow_an_update_of_a_dense_module(deployment, tmp_path, modes, shards):
    (peer := new_embedder(tmp_path / "base", modes)).save(str(tmp_path / "old"), create_model_card=False)
    server = deployment.serve(tmp_path / "old", "-tp", shards, "--admin-key", "the-key-of-an-admin", *SHORT_STEPS)
    old = peer.encode(TEXTS)
    with torch.no_grad():
        peer[3].linear.bias += 0.1
    peer.save(str(tmp_path / "new"), create_model_card=False)
    server.wait_serving()
    with server.client() as client, AdminClient(server.address("grpc"), admin_key="the-key-of-an-admin") as admin:
        np.testing.assert_allclose(
            check_same_bits(TEXTS, 20, deployment, server, client, vectors), old, atol=1e-5, rtol=0
        )
        admin.update_weights(str(tmp_path / "new"))
        np.testing.assert_allclose(new := vectors(client, TEXTS), peer.encode(TEXTS), atol=1e-5, rtol=0)
        assert np.abs(new - old).max() > 0.01


@pytest.mark.large
@pytest.mark.parametrize("head", ["classifier", "tokens"])
def test_scores(deployment, tmp_path, head):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore, Transformer
    from transformers import AutoModelForSequenceClassification

    save_decoder(base := tmp_path / "base")
    if head == "classifier":
        AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).save_pretrained(base)
        peer = CrossEncoder(str(base), device="cpu")
    else:
        modules = [Transformer(str(base), transformer_task="text-generation"), LogitScore(250, 5)]
        peer = CrossEncoder(modules=modules, device="cpu")
    peer.float().save(str(tmp_path / "saved"), create_model_card=False)
    server = deployment.serve(tmp_path / "saved", "-tp", 2, *SHORT_STEPS)
    expected = peer.predict([("Where?", text) for text in TEXTS])
    server.wait_serving()
    with server.client() as client:
        np.testing.assert_allclose(
            check_same_bits(TEXTS, 20, deployment, server, client, scores), expected, atol=1e-5, rtol=0
        )
