"""Adapters that PEFT wrote, on a whole server."""

import os
import shutil
import signal

import pytest
import torch

from phalanx.bench.faults.streams import Streams
from tests.gpu.serving import calls, run
from tests.models import real_folder, save_tiny_llama
from tests.shard.models.adapters.written import save_adapter

SETTINGS = {"usual": {}, "all": {"target_modules": "all-linear", "r": 16, "use_rslora": True, "lora_alpha": 4}}


@torch.no_grad()
def peft_logprobs(model, stream):
    prompt = stream.call[0]
    logits = model(torch.tensor([prompt + stream.token_ids])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(1)[range(len(logits)), stream.token_ids]


@pytest.mark.parametrize(
    "is_real", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.large)]
)
def test_pefts_logprobs_with_the_same_bits_alone_among_others_on_3_shards_and_through_a_kill(shards, tmp_path, is_real):
    if is_real:
        from transformers import AutoModelForCausalLM

        base = AutoModelForCausalLM.from_pretrained(folder := real_folder(), dtype=torch.float32)
    else:
        base = save_tiny_llama(folder := tmp_path / "base", vocab_size=257)
    models = {name: save_adapter(base, tmp_path / name, spread=0.02, **each) for name, each in SETTINGS.items()}
    flags = "--dtype", "float32", "--served-model-name", "base", "--enable-lora"
    flags += "--lora-modules", *(f"{name}={tmp_path / name}" for name in models)
    models["base"] = base
    asked = [(prompt, each | {"model": name}) for name in models for prompt, each in calls(12, lengths=(40, 3))]

    with shards.serving(folder, 1, *flags, "--max-loras", 1) as server:
        alone = [run(server, [call])[0] for call in asked]
    for stream in alone:
        # The prompts are the same, so a prefix cache that mixed up adapters would fail here.
        errors = {name: (peft_logprobs(models[name], stream) - torch.tensor(stream.logprobs)).abs() for name in models}
        assert errors.pop(stream.call[1]["model"]).max() < 3e-4 < 0.01 < min(each.max() for each in errors.values())

    with shards.serving(folder, 3, *flags, "--max-lora-rank", 64) as server:
        for name in SETTINGS:
            shutil.rmtree(tmp_path / name)
        with Streams(server, asked, repeat=True) as streams:
            streams.wait_for_tokens(2)
            os.kill(server.worker(1), signal.SIGKILL)
            server.logged(lifecycle="resume", epoch=2)
            for stream in streams.finish():
                assert stream.content == alone[asked.index(stream.call)].content
        assert not server.status()["fallbacks"]
