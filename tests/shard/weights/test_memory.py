"""A shard never holds much more than its own slice."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

SIZES = (1, 2, 4)


def save(folder, form, hidden, layers):
    """A Llama in a 7B's proportions. Returns the bytes that it should take in memory."""
    mlp, vocabulary = hidden * 11 // 4, hidden * 8
    matrices = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    matrices |= {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden), "mlp.down_proj": (hidden, mlp)}
    tensors = {f"{name}.weight": torch.ones(vocabulary, hidden).half() for name in ("model.embed_tokens", "lm_head")}
    tensors["model.norm.weight"] = torch.ones(hidden).half()
    for prefix in (f"model.layers.{layer}" for layer in range(layers)):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{prefix}.{name}.weight"] = torch.ones(hidden).half()
        for name, (rows, columns) in matrices.items():
            parts = {"weight": torch.ones(rows, columns, dtype=torch.half)}
            if form in ("awq", "gptq"):
                parts = {
                    "qweight": torch.ones((columns, rows // 8) if form == "awq" else (columns // 8, rows)).int(),
                    "qzeros": torch.ones(columns // 128, rows // 8).int(),
                    "scales": torch.ones(columns // 128, rows).half(),
                }
            tensors |= {f"{prefix}.{name}.{key}": part for key, part in parts.items()}
        if form == "experts":
            tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{prefix}.mlp.")}
            shapes = {
                "gate.weight": (8, hidden),
                "experts.gate_up_proj": (8, hidden, hidden),
                "experts.down_proj": (8, hidden, hidden // 2),
            }
            tensors |= {f"{prefix}.mlp.{name}": torch.ones(shape, dtype=torch.half) for name, shape in shapes.items()}
    folder.mkdir()
    write, name = (torch.save, "pytorch_model.bin") if form == "bin" else (save_file, "model.safetensors")
    write(tensors, folder / name)
    config = {"model_type": "llama", "hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocabulary}
    config |= {"num_hidden_layers": layers, "num_attention_heads": 8, "max_position_embeddings": 64}
    if form == "experts":
        config |= {"model_type": "mixtral", "intermediate_size": hidden // 2}
    if form in ("awq", "gptq"):
        config["quantization_config"] = {"quant_method": form, "bits": 4, "group_size": 128}
    (folder / "config.json").write_text(json.dumps(config))
    halved = [name for name in tensors if form == "int8" and ("_proj" in name or "lm_head" in name)]
    return sum(t.nbytes // (2 if name in halved else 1) for name, t in tensors.items())


@pytest.mark.large
def test_the_peak_of_a_load(tmp_path):
    cases, slices = [], {}
    for form, layers in {"dense": 12, "bin": 12, "awq": 32, "gptq": 32, "int8": 20, "experts": 9}.items():
        save(small := tmp_path / f"small-{form}", form, 512, 1)
        whole = save(tmp_path / form, form, 1024, layers)
        cases += [(str(small), str(tmp_path / form), "int8" * (form == "int8"), size) for size in SIZES]
        slices |= {(form, size): whole / size for size in SIZES}
    command = [sys.executable, "-P", Path(__file__).with_name("peaks.py"), json.dumps(cases)]
    peaks = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=280).stdout.split()
    shutil.rmtree(tmp_path)
    ratios = {case: round(int(peak) / size, 2) for (case, size), peak in zip(slices.items(), peaks, strict=True)}
    assert all(0.8 < ratio < 1.3 for ratio in ratios.values()), str(ratios)
