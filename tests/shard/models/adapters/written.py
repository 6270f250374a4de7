"""Adapters that PEFT writes."""

import copy

import torch

from phalanx.formats.peft import read_adapter


def save_adapter(model, folder, seed=0, spread=0.1, **settings):
    """Returns a copy of the model with the adapter. PEFT starts B at zero, which would change nothing."""
    import peft

    torch.manual_seed(seed)
    wrapped = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**{"r": 8, "lora_alpha": 12} | settings))
    with torch.no_grad():
        for name, parameter in wrapped.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, spread)
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    return wrapped.eval().get_base_model()


def read(folder):
    return read_adapter(folder.name, str(folder), str(folder), None, 1 << 30)
