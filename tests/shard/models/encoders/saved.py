"""Small random encoders as transformers saves them, and a way to run them."""

import itertools

import torch

from phalanx.shard import models
from phalanx.shard.models.encoders.encoder import Encoder
from phalanx.shard.weights.checkpoint import Checkpoint

VOCABULARY, LONGEST = 300, 80


def save_encoder(folder, name="BertModel", **overrides):
    """`name` is one of transformers' classes."""
    import transformers

    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 48,
        "intermediate_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": LONGEST + (0 if name.startswith("Bert") else 2),
        "initializer_range": 0.2,
    }
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings | overrides)).eval()
    with torch.no_grad():
        for own, parameter in model.named_parameters():
            if own.endswith("bias") or "LayerNorm" in own:
                parameter.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder)
    return model


def load_encoder(folder, ops, max_model_len=LONGEST, rank=0, size=1, **options):
    model = models.describe((folder / "config.json").read_text(), pools=True)
    checkpoint = Checkpoint(sorted(folder.glob("*.safetensors")), lambda done, total: None)
    encoder = Encoder(model, checkpoint, ops, rank, size, max_model_len, **options)
    checkpoint.refuse_unread()
    return encoder


def random_inputs(*lengths):
    """Token ids, and token types that turn to 1 half way. No id is the padding token's."""
    draw = torch.Generator().manual_seed(0)
    return [(torch.randint(2, VOCABULARY, (n,), generator=draw), (torch.arange(n) > n // 2).long()) for n in lengths]


def encode(encoder, inputs, first_rows=False):
    """float32 on the host."""
    (token_ids, types), lengths = map(torch.cat, zip(*inputs, strict=True)), [len(ids) for ids, _ in inputs]
    positions, starts = torch.cat(list(map(torch.arange, lengths))), torch.tensor([0, *itertools.accumulate(lengths)])
    columns = [column.to(encoder.ops.device, torch.int32) for column in (token_ids, positions, types, starts)]
    hidden = encoder.encode(*columns, max(lengths), columns[3][:-1] if first_rows else None)
    return hidden.to("cpu", torch.float32, copy=True)


@torch.no_grad()
def expected_states(model, inputs):
    has_types = model.config.type_vocab_size > 1
    outputs = (model.base_model(ids[None], token_type_ids=types[None] * has_types) for ids, types in inputs)
    return torch.cat([output.last_hidden_state[0] for output in outputs])
