"""Each family against the code that it was published with, and with the same bits at any shard count."""

import json
import zlib
from array import array
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from phalanx.errors import ConfigError, InvalidRequestError
from phalanx.kernels.reference import ReferenceOps
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.images.side_files import find_side
from phalanx.shard import models
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.models.tower import Tower
from phalanx.vision import open_side
from tests.shard.models.checkpoints import edit_config
from tests.shard.models.test_published import Recorder, Shapes
from tests.shard.stand_ins import new_runner
from tests.vision.expected import transformers_steps
from tests.vision.models import MOLMO, molmo_shapes, save_idefics, save_qwen
from tests.vision.pictures import asking, noise, saved

AI2 = json.loads(Path(__file__).with_name("molmo.json").read_text())
"""From the model and preprocessor of github.com/allenai/molmo at 793fa38, in float32, for `save_molmo`'s weights."""
GREEDY = {"temperature": 0, "logprobs": 5, "ignore_eos": True}
TURNS = [
    [noise(300, 170), "What is this?"],
    ["Compare", noise(57, 400, 1), "with", noise(1, 1, 2), noise(640, 480, 3), "and say which is larger, and why."],
]
ONE_SHARD = "--dtype", "float32", "--threads", 2
SEVERAL = "--dtype", "float32", "--threads", 1, "--max-num-batched-tokens", 50


@pytest.mark.slow
def test_molmo_gives_what_ai2s_code_does(shards, molmo):
    runs = []
    for count, flags in ((1, ONE_SHARD), (3, SEVERAL)):
        # Its folder has code that ends any process that runs it.
        with shards.serving(molmo, count, *flags, "--trust-remote-code") as server, server.client() as client:
            runs.append([])
            for name, case in AI2.items():
                chat = asking("What is this?", picture := noise(*case["size"]))
                prompt, reply = client.tokenize(chat), client.generate(chat, max_tokens=3, **GREEDY)
                assert (len(prompt), zlib.crc32(array("i", prompt))) == (case["prompt_tokens"], case["prompt_crc32"])
                assert reply.usage.prompt_tokens == len(prompt)
                for ours, theirs in zip(reply.logprobs, case["top_logprobs"], strict=True):
                    found = dict(zip(map(str, ours.top_token_ids), ours.top_logprobs, strict=True))
                    assert found == pytest.approx(theirs, abs=1e-3), name
                runs[-1].append(list(reply.logprobs))
            assert client.tokenize("What is this?", images=picture) == prompt
            assert "<im_patch>" in client.detokenize(prompt).text
            # Its image tokens are past the end of the logits.
            assert client.generate(chat, repetition_penalty=1.3, max_tokens=40, ignore_eos=True).finish_reason
            with pytest.raises(InvalidRequestError, match="no probability to an image's tokens"):
                client.generate(chat, prompt_logprobs=0)
    assert runs[0] == runs[1]


def as_published_qwen(folder):
    """A flat config, as transformers 4 wrote it, and its names for the weights."""
    config = edit_config(folder)
    rope = (text := config["text_config"]).pop("rope_parameters")
    flat = {name: value for name, value in text.items() if name not in ("model_type", "layer_types")}
    flat |= {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    edit_config(folder, "text_config", **flat)
    (folder / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 3136, "max_pixels": 28 * 28 * 600}))
    rename(folder, lambda name: name.replace("model.language_model.", "model.").replace("model.visual.", "visual."))


def as_transformers_5_holds_qwen(folder):
    def nested(name):
        is_text = name.startswith("model.") and not name.startswith(("model.language_model.", "model.visual."))
        return name.replace("model.", "model.language_model.", 1) if is_text else name

    rename(folder, lambda name: f"model.{name}" if name.startswith("visual.") else nested(name))


def rename(folder, new_name):
    tensors = load_file(path := folder / "model.safetensors")
    save_file({new_name(name): tensor for name, tensor in tensors.items()}, path)


@pytest.mark.parametrize(
    ("save", "forms"),
    [
        pytest.param(save_qwen, [as_transformers_5_holds_qwen, as_published_qwen], marks=pytest.mark.slow),
        (save_idefics, []),
        pytest.param(lambda folder: save_idefics(folder, "SmolVLM"), [], marks=pytest.mark.large),
    ],
    ids=["qwen2_5_vl", "idefics3", "smolvlm"],
)
def test_a_family_gives_what_transformers_does(shards, tmp_path, save, forms):
    save(tmp_path)
    expected, runs = [transformers_steps(tmp_path, parts, 6) for parts in TURNS], []
    for index, (count, flags) in enumerate(((1, ONE_SHARD), (2, SEVERAL))):
        if forms:
            forms[index](tmp_path)
        with shards.serving(tmp_path, count, *flags) as server, server.client() as client:
            runs.append([])
            for parts, (prompt, token_ids, logprobs) in zip(TURNS, expected, strict=True):
                reply = client.generate(asking(*parts), max_tokens=6, **GREEDY)
                assert (client.tokenize(asking(*parts)), reply.token_ids) == (prompt, token_ids)
                for ours, theirs in zip(reply.logprobs, logprobs, strict=True):
                    assert ours.top_logprobs == pytest.approx(theirs[list(ours.top_token_ids)].tolist(), abs=1e-3)
                runs[-1].append(list(reply.logprobs))
            plain = client.detokenize(client.tokenize([{"role": "user", "content": "No picture"}])).text
            assert plain.startswith("user: No picture")
    assert runs[0] == runs[1]


def test_without_its_tower_a_model_reads_text_and_says_why_it_takes_no_image(shards, qwen):
    with shards.serving(qwen, 1, "--language-model-only") as server, server.client() as client:
        assert client.generate("Hello", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
        assert client.model_info().max_images == 0
        with pytest.raises(InvalidRequestError, match=r"messages\[0\].parts\[0\] is an image.*--language-model-only"):
            client.generate(asking(saved(noise(9, 9))))


@pytest.mark.parametrize("family", ["molmo", "qwen", "idefics"])
def test_the_memory_profile_encodes_as_much_as_any_picture_can_need(request, family):
    folder = request.getfixturevalue(family)
    side = find_side(edit_config(folder), ModelConfig(str(folder)), str(folder), None)
    ops = ReferenceOps(torch.device("cpu"), torch.float32)
    images = new_runner(folder, ops, max_model_len=2048, image_settings=json.dumps(side.settings)).images
    with mock.patch.object(images.tower, "encode", wraps=images.tower.encode) as encode:
        images.fill_for_profile()
    profiled = max(call.args[0].size for call in encode.call_args_list)
    cut = [piece.pixels.size for size in ((3000, 2000), (100, 4000)) for piece in side.cut(noise(*size)).pieces]
    assert profiled / 1.2 < max(cut) <= profiled


MOLMO_7B = MOLMO | {
    "hidden_size": 3584,
    "intermediate_size": 37888,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "embedding_size": 152064,
    "num_hidden_layers": 28,
}


@pytest.mark.parametrize("gathers", [False, True])
def test_the_plan_of_molmo_7b_is_valid_at_2_4_and_8_shards(gathers):
    config, shapes = json.dumps(MOLMO_7B), molmo_shapes(MOLMO_7B, width=1024, depth=23, block_neurons=4096)
    assert sum(torch.Size(shape).numel() for shape in shapes.values()) == pytest.approx(8.02e9, rel=1e-3)
    text = sum(torch.Size(shape).numel() for name, shape in shapes.items() if "vision" not in name and len(shape) > 1)
    for size in (2, 4, 8):
        held = []
        for rank in range(size):
            checkpoint, ops = Shapes(shapes), Recorder()
            checkpoint.layout = lambda name: torch.empty(shapes[name], device="meta")
            Decoder(models.describe(config), checkpoint, ops, rank, size, 4096, gathers=gathers)
            held.append(sum(rows * columns for rows, columns in ops.shapes))
            Tower(open_side(config, "{}"), checkpoint, None, ops)
            assert checkpoint.used == {name for name in shapes if ".resblocks.22." not in name}
        assert text <= sum(held) < 1.02 * text
        assert max(held) < 1.05 * text / size


@pytest.mark.parametrize("setting", [{"norm_after": True}, {"moe_num_experts": 64}, {"layer_norm_type": "default"}])
def test_other_molmos_are_refused_by_name(setting):
    with pytest.raises(ConfigError, match=f"sets {next(iter(setting))}"):
        models.describe(json.dumps(MOLMO | setting))
