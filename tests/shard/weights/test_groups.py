"""Whole servers: which weights their shards load, and that all hold the same in every epoch."""

import json
import math
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.commands import shard_address
from tests.models import save_tiny_llama
from tests.packing import save_packed


def tokens(server):
    with server.client() as client:
        response = client.generate("Hello", max_tokens=12, temperature=0, ignore_eos=True, logprobs=0)
    assert len(response.logprobs) == 12
    assert all(math.isfinite(entry.logprob) for entry in response.logprobs)
    return list(response.token_ids)


def test_shards_whose_copies_differ_in_one_value_are_refused(deployment, tiny, tmp_path, monkeypatch):
    folders = [shutil.copytree(tiny, tmp_path / name) for name in "ab"]
    original = load_file(tiny / "model.safetensors")
    # Rank 1 does not even read this row.
    (table := original["model.embed_tokens.weight"].clone())[70, 3] += 1e-4
    save_file(original | {"model.embed_tokens.weight": table}, folders[1] / "model.safetensors")
    # One path that is another folder for each process, as on three machines. The scheduler's has no weights.
    model = "/proc/self/cwd"
    monkeypatch.chdir(shutil.copytree(tiny, tmp_path / "own", ignore=shutil.ignore_patterns("*.safetensors")))
    addresses = [shard_address(deployment.shard(prefix=["env", "-C", str(folder)])) for folder in folders]

    server = deployment.scheduler(model, addresses)
    assert server.wait() == 1
    (line,) = server.complaints()
    assert all(part in line["event"] for part in ("different weights", "rank 0 (", f"rank 1 ({addresses[1]})"))

    save_file(original, folders[1] / "model.safetensors")
    deployment.scheduler(model, addresses).wait_serving()


def test_dummy_weights_need_no_file_and_do_not_depend_on_the_split(shards, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    outputs = []
    for count in (1, 2):
        with shards.serving(folder, count, "--load-format", "dummy") as server:
            outputs.append(tokens(server))
    assert outputs[0] == outputs[1]


def test_an_old_gptq_checkpoint_serves_as_it_was_published(shards, tmp_path):
    save_tiny_llama(tmp_path / "dense", intermediate_size=192)
    save_packed(tmp_path / "dense", folder := tmp_path / "packed", "gptq", 32, shuffled=True)
    with shards.serving(folder, 2) as server:
        expected = tokens(server)
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "desc_act": True}))
    for name in [name for name in tensors if name.endswith(".scales")]:
        tensors[name.replace("scales", "bias")] = torch.zeros_like(tensors[name][0])
    torch.save(tensors, folder / "gptq_model-4bit-32g.bin")
    (folder / "model.safetensors").unlink()
    with shards.serving(folder, 2) as server:
        assert tokens(server) == expected
