"""Finding and reading the files of a checkpoint."""

import json
import os
import re
import zipfile

import pytest
import torch
from safetensors.torch import save_file

from phalanx.errors import ConfigError
from phalanx.shard.weights.checkpoint import Checkpoint, DummyCheckpoint
from phalanx.shard.weights.files import find_weights

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9976570520\n"


def quiet(done, total):
    pass


def tensors():
    generator = torch.Generator().manual_seed(0)
    shapes = {"a.weight": (96, 200), "b.weight": (200, 96), "norm.weight": (97,)}
    return {name: torch.randn(shape, generator=generator).half() for name, shape in shapes.items()}


def save(folder, name, content=None):
    """A name with {} is saved in parts, with an index."""
    content, write = content or tensors(), save_file if name.endswith("safetensors") else torch.save
    if "{}" not in name:
        return write(content, folder / name)
    files = {key: name.format(f"-0000{i + 1}-of-0000{len(content)}") for i, key in enumerate(content)}
    for key, file in files.items():
        write({key: content[key]}, folder / file)
    (folder / f"{name.format('')}.index.json").write_text(json.dumps({"weight_map": files}))


def open_folder(folder, load_format="auto"):
    return Checkpoint(find_weights(str(folder), "", str(folder), load_format, quiet), quiet)


def assert_holds(checkpoint, content):
    for name, tensor in content.items():
        for ranges in ((), (range(5, 70),), (range(3, 90), range(16, 48)))[: tensor.dim() + 1]:
            expected = tensor[tuple(slice(r.start, r.stop) for r in ranges)]
            assert torch.equal(checkpoint.read(name, tuple(tensor.shape), *ranges), expected)


NAMES = ["model.safetensors", "model{}.safetensors", "pytorch_model.bin", "pytorch_model{}.bin"]


@pytest.mark.parametrize("name", [*NAMES, "gptq_model-4bit-128g.safetensors", "awq{}.safetensors", "awq_w4.pt"])
def test_each_layout_gives_the_same_slices_and_digest(tmp_path, monkeypatch, name):
    monkeypatch.setattr("phalanx.shard.weights.checkpoint._WINDOW_BYTES", 3000)
    save(tmp_path, name)
    (tmp_path / "training_args.bin").write_text("not weights")
    assert_holds(open_folder(tmp_path), tensors())
    (plain := tmp_path / "plain").mkdir()
    save(plain, "model.safetensors")
    assert open_folder(tmp_path).digest() == open_folder(plain).digest()


@pytest.mark.parametrize("form", ["archive", "before 1.6", "compressed"])
def test_a_bin_whose_tensors_share_storage(tmp_path, form):
    whole, path = tensors()["a.weight"], tmp_path / "pytorch_model.bin"
    content = {"whole": whole, "turned": whole.T, "part": whole[2:, 7:], "parameter": torch.nn.Parameter(whole * 2)}
    torch.save(content, path, _use_new_zipfile_serialization=form != "before 1.6")
    if form == "compressed":
        with zipfile.ZipFile(path) as archive:
            entries = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for entry in entries.items():
                archive.writestr(*entry)
    assert_holds(open_folder(tmp_path), content)
    assert open_folder(tmp_path).digest() != Checkpoint([], quiet).digest()


def test_safetensors_with_an_unaligned_header(tmp_path):
    save(tmp_path, "model.safetensors")
    data = (path := tmp_path / "model.safetensors").read_bytes()
    size = int.from_bytes(data[:8], "little")
    path.write_bytes((size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :])
    assert_holds(open_folder(tmp_path), tensors())


@pytest.mark.parametrize("is_archive", [True, False])
def test_a_pickle_that_calls_a_function_is_refused_and_does_not_run(tmp_path, is_archive):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(tensors() | {"x": Call()}, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_archive)
    with pytest.raises(ConfigError, match=r"pytorch_model.bin would run code \(posix.mkdir\)"):
        open_folder(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_the_load_format_chooses(tmp_path):
    other = {name: -tensor for name, tensor in tensors().items()}
    save(tmp_path, "pytorch_model.bin", other)
    with pytest.raises(ConfigError, match=r"has no model\.safetensors, .* --load-format safetensors"):
        open_folder(tmp_path, "safetensors")
    save(tmp_path, "model{}.safetensors")
    assert_holds(open_folder(tmp_path), tensors())
    assert_holds(open_folder(tmp_path, "pt"), other)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "has no"),
        (lambda path: os.truncate(path, path.stat().st_size - 9), "damaged or incomplete|Cannot read"),
        (lambda path: os.truncate(path, 0), "damaged or incomplete|Cannot read"),
        (lambda path: path.write_text("<html>Sign in</html>"), "damaged or incomplete|Cannot read"),
        (lambda path: path.write_text(POINTER), "is a Git LFS pointer"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, damage, cause):
    save(tmp_path, name)
    for path in sorted(tmp_path.iterdir()):
        save(tmp_path, name)
        damage(path)
        with pytest.raises(ConfigError, match=cause) as error:
            open_folder(tmp_path)
        assert path.name.removesuffix(".index.json") in str(error.value)


@pytest.mark.parametrize("files", [[], {}, {"a": 1}, {"a": "../model.safetensors"}])
def test_a_bad_index(tmp_path, files):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with pytest.raises(ConfigError, match=r"not an index of weights|outside the model's folder"):
        open_folder(tmp_path)


def test_two_files_that_could_each_be_the_model(tmp_path):
    save(tmp_path, "4bit.safetensors")
    save(tmp_path, "8bit.safetensors")
    with pytest.raises(ConfigError, match=r"several files of weights \(4bit.safetensors, 8bit.safetensors\)"):
        open_folder(tmp_path)


def test_the_config_can_name_the_file(tmp_path):
    save(tmp_path, "model.safetensors")
    save(tmp_path, "tuned.safetensors")
    folder = str(tmp_path)
    assert find_weights(folder, "", folder, "auto", quiet, "tuned.safetensors") == [tmp_path / "tuned.safetensors"]
    for name, cause in (("gone.safetensors", "has no gone"), ("../tuned.safetensors", "in the model's folder")):
        with pytest.raises(ConfigError, match=cause):
            find_weights(folder, "", folder, "auto", quiet, name)


def test_mistrals_own_format_is_not_taken_for_transformers(tmp_path):
    save(tmp_path, "consolidated.safetensors")
    with pytest.raises(ConfigError, match=r"consolidated\.safetensors is in its maker's own format"):
        open_folder(tmp_path)


def test_two_files_that_disagree_on_a_tensor(tmp_path):
    save(tmp_path, "a.safetensors")
    save(tmp_path, "b.safetensors", content := tensors())
    paths = sorted(tmp_path.iterdir())
    assert_holds(Checkpoint(paths, quiet), content)
    content["a.weight"][40, 7] += 1
    save(tmp_path, "b.safetensors", content)
    with pytest.raises(ConfigError, match=r"hold different values of a\.weight"):
        Checkpoint(paths, quiet)


def test_a_file_that_changes_while_it_is_read(tmp_path):
    save(tmp_path, "model.safetensors")
    checkpoint = open_folder(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 500)
    with pytest.raises(ConfigError, match="cut short while"):
        checkpoint.read("a.weight", (96, 200))


@pytest.mark.parametrize(
    ("name", "value", "is_harmless"),
    [
        ("model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(8), True),
        ("h.0.attn.bias", torch.ones(1, 1, 4, 4), True),
        ("h.0.attn.masked_bias", torch.tensor(-1e4), True),
        ("a.bias", torch.zeros(96), True),
        ("model.embeddings.position_ids", torch.arange(8), True),
        ("mtp.layers.0.mlp.up_proj.weight", tensors()["a.weight"], True),
        ("score.weight", torch.ones(1, 96), True),
        ("model.vision_tower.patch_embedding.weight", torch.ones(4, 4), True),
        ("base_model.model.model.layers.0.mlp.up_proj.lora_A.weight", torch.ones(4, 96), False),
        ("lm_head.weight", -tensors()["a.weight"], False),
        ("h.0.attn.c_attn.bias", torch.eye(96)[95], False),
        ("model.layers.0.self_attn.q_norm.weight", torch.ones(16), False),
        ("model.layers.9.mlp.up_proj.weight", tensors()["a.weight"], False),
    ],
)
def test_a_tensor_that_nothing_read(tmp_path, name, value, is_harmless):
    save(tmp_path, "model.safetensors", tensors() | {name: value})
    assert_holds(checkpoint := open_folder(tmp_path), tensors())
    if is_harmless:
        checkpoint.refuse_unread()
    else:
        with pytest.raises(ConfigError, match=f"has {re.escape(name)}, which"):
            checkpoint.refuse_unread()


def test_dummy_slices_are_parts_of_one_tensor():
    content = {name: DummyCheckpoint(quiet).read(name, tuple(tensor.shape)) for name, tensor in tensors().items()}
    assert_holds(DummyCheckpoint(quiet), content)
    assert torch.linalg.matrix_rank(content["a.weight"].float()) == 96
