"""Models with random weights, in the shapes of published ones. Speed depends on the shape alone."""

import json
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

SHAPES = {
    "random-Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "full_attention_interval": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "vocab_size": 248_320,
        "tie_word_embeddings": True,
    }
}
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def build(name: str, cache: Path) -> Path:
    """The model's folder, which is made on first use."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if (folder := cache / name).exists():
        return folder
    part = cache / f"{name}.part"
    shutil.rmtree(part, ignore_errors=True)
    part.mkdir()
    config = AutoConfig.for_model(**SHAPES[name], bos_token_id=1, eos_token_id=2)
    vocabulary = _save_tokenizer(part, config.vocab_size)
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # llama.cpp fails a request whose text is not UTF-8. A token whose logit is zero is never the likeliest.
    partial_characters = [token_id for token, token_id in vocabulary.items() if not token.lstrip("Ġ").isascii()]
    network.get_output_embeddings().weight.data[partial_characters] = 0
    network.save_pretrained(part)
    return part.rename(folder)


def scramble(model: Path, folder: Path) -> Path:
    """A copy of a model with its vocabulary in reverse. As a drafter it takes as long, and is all but never right."""
    from safetensors.torch import load_file, save_file

    if folder.exists():
        return folder
    shutil.copytree(model, part := folder.with_name(f"{folder.name}.part"), dirs_exist_ok=True)
    for path in part.glob("*.safetensors"):
        tensors = load_file(model / path.name)
        tables = {name: table.flip(0) for name, table in tensors.items() if "embed_tokens" in name or "lm_head" in name}
        save_file(tensors | tables, path)
    return part.rename(folder)


def _save_tokenizer(folder: Path, size: int) -> dict[str, int]:
    """Adds made-up words up to `size`. Otherwise Phalanx would sample among fewer tokens than its peers."""
    source = Path(snapshot_download(_TOKENIZER, allow_patterns=["tokenizer*.json"]))
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocabulary: dict[str, int] = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġword{token_id}": token_id for token_id in range(len(vocabulary), size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return vocabulary
