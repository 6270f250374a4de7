"""LoRA adapters on a real GPU, against merged weights and through a device fault. The GPU bundle has no PEFT."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file

from tests.gpu.serving import REHEARSAL, Model, calls, captures, run, survive

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (REHEARSAL or torch.cuda.is_available()), reason="needs an NVIDIA GPU"),
    # tests/serving/test_adapters.py proves the same on CPU shards.
    *([pytest.mark.large] if REHEARSAL else []),
]
ADAPTERS = {"usual": (8, ("q_proj", "v_proj")), "all": (16, ("_proj",))}
ALPHA = 12


@torch.no_grad()
def save_adapter(model, folder, rank, endings):
    """In PEFT's format. Returns a copy of the model with the adapter merged into it."""
    merged, tensors, draw = copy.deepcopy(model), {}, torch.Generator().manual_seed(rank)
    for name, module in merged.named_modules():
        if name.endswith(endings):
            a = torch.randn(rank, module.in_features, generator=draw) * 0.03
            b = torch.randn(module.out_features, rank, generator=draw) * 0.1
            tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
            module.weight += ALPHA / rank * b @ a
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": ALPHA}))
    return merged


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("float16", 0.05)])
def test_tokens_match_merged_weights_and_depend_on_no_batch_or_recovery(deployment, tmp_path, dtype, tolerance):
    model = Model(tmp_path / "model")
    references = {name: save_adapter(model.reference, tmp_path / name, *each) for name, each in ADAPTERS.items()}
    flags = "--served-model-name", "base", "--enable-lora", "--lora-modules", *(f"{n}={tmp_path / n}" for n in ADAPTERS)
    server = model.serve(deployment, "--dtype", dtype, "--deterministic", "--standby", 0, *flags)
    expected, asked = {}, []
    for name, reference in (references | {"base": model.reference}).items():
        model.reference = reference
        asked += (own := [(prompt, each | {"model": name}) for prompt, each in calls(120, lengths=(530, 600))])
        model.check(alone := [stream for call in own for stream in run(server, [call])], tolerance)
        expected |= {repr(stream.call): stream.content for stream in alone}
    assert REHEARSAL or captures(server, kind="decode")
    streams, blame = survive(deployment, server, "illegal-access", 0, asked)
    assert blame == ("device_error", 0)
    for stream in streams:
        assert stream.content == expected[repr(stream.call)]
