"""The pixels and the tower of Qwen3-VL and Qwen3.5, against transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from phalanx.errors import ConfigError
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.shard.models.tower import Tower
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.vision import open_side
from tests.shard.models.checkpoints import edit_config
from tests.vision.models import QWEN3_FAMILIES, QWEN3_PROCESSOR
from tests.vision.pictures import noise
from tests.vision.test_families import rename


def new_tower(folder, settings=QWEN3_PROCESSOR, dtype=torch.float32, **vision):
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= vision
    checkpoint = Checkpoint([folder / "model.safetensors"], lambda done, total: None)
    return Tower(open_side(json.dumps(config), json.dumps(settings)), checkpoint, None, CpuOps(dtype, 1))


def encode(tower, picture, threads=1):
    (piece,) = tower.side.cut(picture).pieces
    return tower.encode(piece.pixels, threads, lambda: None)


@pytest.mark.parametrize("family", QWEN3_FAMILIES)
def test_pixels_and_rows_are_transformers(qwen3, family):
    tower, processor = new_tower(qwen3(family)), transformers.Qwen2VLImageProcessorPil(**QWEN3_PROCESSOR)
    network = transformers.AutoModelForImageTextToText.from_pretrained(qwen3(family)).model.visual
    assert tower.side.row_parts == (4 if "vl" in family else 1)
    for picture in (noise(500, 290), noise(57, 400, 1), noise(1, 1, 2)):
        cut, theirs = tower.side.cut(picture), processor(picture, return_tensors="pt")
        assert [1, 2 * cut.grid[0], 2 * cut.grid[1]] == theirs["image_grid_thw"][0].tolist()
        frames = (theirs["pixel_values"].view(-1, 3, 2, 256).numpy() + 1) * 127.5
        assert np.abs(frames - cut.pieces[0].pixels.reshape(-1, 3, 1, 256)).max() < 1e-3
        with torch.no_grad():
            found = network(theirs["pixel_values"], theirs["image_grid_thw"])
        expected = torch.cat([found.pooler_output, *getattr(found, "deepstack_features", [])], 1)
        torch.testing.assert_close(rows := encode(tower, picture), expected, atol=1e-3, rtol=0)
        assert rows.shape == (cut.text.count("<|image_pad|>"), 96 * tower.side.row_parts)
        assert torch.equal(encode(tower, picture, threads=3), rows)


def test_16_bit_weights_give_nearly_the_same_rows(qwen3):
    exact, rounded = (
        encode(new_tower(qwen3("qwen3_vl"), dtype=t), noise(99, 60)) for t in (torch.float32, torch.bfloat16)
    )
    assert rounded.dtype == torch.float32 and 0 < (rounded - exact).norm() < 0.05 * exact.norm()


def test_settings_that_are_left_out_are_the_published_ones(qwen3):
    folder, picture = qwen3("qwen3_5"), noise(90, 50)
    expected = encode(new_tower(folder), picture)
    for settings in ({}, {"size": {"longest_edge": 1 << 20}}):
        assert torch.equal(encode(new_tower(folder, settings), picture), expected)
    assert new_tower(folder).side.largest_piece(262_144) == (256, 256, 3, 256)
    assert new_tower(folder, QWEN3_PROCESSOR | {"max_pixels": 32 * 32 * 6}).side.cut(noise(900, 600)).grid == (2, 3)


def test_a_tower_that_does_not_fit_its_decoder_is_refused(qwen3, tmp_path):
    for layers in ([0, 1, 4], [0, 1, 1], [-1, 0, 1]):
        with pytest.raises(ConfigError, match="must list distinct layers of 0 to 3"):
            new_tower(qwen3("qwen3_vl"), deepstack_visual_indexes=layers)
    shutil.copytree(qwen3("qwen3_vl"), tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, text_config={"hidden_size": 48})
    with pytest.raises(ConfigError, match="out_hidden_size is 96, and the hidden_size is 48"):
        new_tower(tmp_path)
    rename(tmp_path, lambda name: name.replace("visual", "other"))
    with pytest.raises(ConfigError, match=r"lacks its image tower \(model.visual.\*\); set --language-model-only"):
        new_tower(tmp_path)
