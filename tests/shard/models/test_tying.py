"""Every way in which a model with tied embeddings gets saved, against what transformers makes of the same folder."""

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from transformers import AutoModelForCausalLM

from phalanx.errors import ConfigError
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.shard import models
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.weights.checkpoint import Checkpoint
from tests.models import save_tiny
from tests.shard.models.cases import GEMMA
from tests.shard.models.checkpoints import edit_config
from tests.shard.models.test_logits import check, round_output
from tests.shard.stand_ins import new_runner

FILE, HEAD = "model.safetensors", "lm_head.weight"


def with_head(change):
    def save(model, folder):
        head = change(model.get_input_embeddings().weight.detach().clone())
        save_file(load_file(folder / FILE) | {HEAD: head}, folder / FILE)

    return save


def train_last_rows(head):
    """They are all in the share of the second of two ranks."""
    head[254:257] += 1
    return head


def head_alone(model, folder):
    tensors = {name: tensor for name, tensor in load_file(folder / FILE).items() if "embed_tokens" not in name}
    save_file(tensors | {HEAD: model.lm_head.weight.detach()}, folder / FILE)


def state_dict(model, folder):
    (folder / FILE).unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


WAYS = {
    "a few rows trained": with_head(train_last_rows),
    "the whole head trained": with_head(lambda head: head + 0.1 * torch.randn_like(head)),
    "a copy": with_head(lambda head: head),
    "a copy in bfloat16": with_head(torch.Tensor.bfloat16),
    "the head alone": head_alone,
    "safetensors' save_model": lambda model, folder: save_model(model, folder / FILE, {"format": "pt"}),
}


def saved(folder, model_type, way, **settings):
    WAYS[way](save_tiny(folder, model_type, num_hidden_layers=1, tie_word_embeddings=True, **settings), folder)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def load(folder, path=FILE):
    checkpoint = Checkpoint([folder / path], lambda done, total: None)
    decoder = Decoder(
        models.describe((folder / "config.json").read_text()), checkpoint, CpuOps(torch.float32, 1), 0, 1, 8
    )
    checkpoint.refuse_unread()
    return decoder


@pytest.mark.parametrize("way", WAYS)
def test_a_tied_llama_gives_what_transformers_gives(tmp_path, way):
    model = saved(tmp_path, "llama", way)
    for implementation in ("phalanx", "transformers"):
        check(model, tmp_path, (2,), model_impl=implementation)
    load(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "way", "settings"),
    [
        ("gpt2", "a few rows trained", {}),
        ("gemma2", "the head alone", GEMMA),
        ("gemma", "the head alone", {"head_dim": 24, "pad_token_id": None}),
        ("gemma", "a few rows trained", {"head_dim": 24, "pad_token_id": None}),
    ],
)
def test_so_do_families_with_other_names_or_a_scaled_embedding(tmp_path, model_type, way, settings):
    check(saved(tmp_path, model_type, way, **settings), tmp_path, (1,), model_impl="auto")


def test_int8_rounds_the_trained_head(tmp_path):
    model = saved(tmp_path, "llama", "the whole head trained")
    round_output(model)
    ours = new_runner(tmp_path, ops := CpuOps(torch.float32, 1), quantization="int8").decoder
    hidden = torch.randn(1, 96)
    torch.testing.assert_close(ops.linear(hidden, ours._output), model.lm_head(hidden), atol=1e-3, rtol=0)


def test_a_head_that_is_a_copy_takes_no_memory(tmp_path):
    model = save_tiny(tmp_path, "llama", num_hidden_layers=1, tie_word_embeddings=True)
    plain = load(tmp_path).weight_bytes
    WAYS["a few rows trained"](model, tmp_path)
    assert load(tmp_path).weight_bytes == plain + model.lm_head.weight.nbytes
    state_dict(model, tmp_path)
    assert load(tmp_path, "pytorch_model.bin").weight_bytes == plain


def test_a_layer_after_the_last_is_left_out_only_if_the_config_says_that_it_guesses_tokens(tmp_path):
    save_tiny(tmp_path, "llama", num_hidden_layers=2)
    edit_config(tmp_path, num_hidden_layers=1)
    with pytest.raises(ConfigError, match=r"has model\.layers\.1\."):
        load(tmp_path)
    edit_config(tmp_path, num_nextn_predict_layers=1)
    load(tmp_path)
