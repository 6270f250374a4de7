"""Whole servers: which weights their shards load, and that all hold the same in every epoch."""

import json
import math
import os
import shutil
import signal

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


def test_other_weights_are_refused_at_the_start_and_in_a_recovery(deployment, tiny, tmp_path, monkeypatch):
    folders = [shutil.copytree(tiny, tmp_path / name) for name in "ab"]
    original = load_file(tiny / "model.safetensors")
    tuned = original | {(name := "model.layers.1.self_attn.v_proj.weight"): original[name] + 1e-4}
    save_file(tuned, folders[1] / "model.safetensors")
    # One path that is another folder for each shard, as on two machines.
    model = "/proc/self/cwd"
    monkeypatch.chdir(folders[0])
    addresses = [shard_address(deployment.shard(prefix=["env", "-C", str(folder)])) for folder in folders]

    server = deployment.scheduler(model, addresses)
    assert server.wait() == 1
    (line,) = server.complaints()
    assert all(part in line["event"] for part in ("different weights", "rank 0 (", f"rank 1 ({addresses[1]})"))

    save_file(original, folders[1] / "model.safetensors")
    server = deployment.scheduler(model, addresses)
    server.wait_serving()
    expected = tokens(server)
    save_file(tuned, folders[1] / "model.safetensors")
    os.kill(server.worker(1), signal.SIGKILL)
    refusal = server.wait_for(lambda: [e["event"] for e in server.log() if "began with" in e["event"]], "a refusal")[0]
    assert "rank 1 (" in refusal
    assert "rank 0 (" not in refusal
    save_file(original, folders[1] / "model.safetensors")
    server.wait_serving(epoch=3)
    assert tokens(server) == expected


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
