"""A tiny Qwen3.5 and its prediction head, trained for a few seconds on a made-up language.

Each token follows from the one two places before it. So the token that the head is given tells it nothing, and it needs
the model's state of the right position. No pair repeats within 2 * SYMBOLS tokens, so n-grams do not help.
"""

import torch
from torch.nn import functional

from tests.shard.models.cases import FULL, LINEAR, save_case
from tests.shard.models.heads.reference import ReferenceHead

SYMBOLS = 60
_STEPS, _TEXTS, _LENGTH = 90, 12, 24
_SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
_SIZES |= {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL], "linear_num_value_heads": 2}


def text(first, second, length):
    return [((second if place % 2 else first) + place // 2 * 7) % SYMBOLS for place in range(length)]


def save_trained(folder):
    model, _ = save_case(folder, "qwen3_5", **_SIZES, linear_value_head_dim=32, initializer_range=0.05)
    head, (recurrent, attending) = ReferenceHead(model), model.get_decoder().layers
    # With a state that forgets at once and faint attention, a long text is no harder than these short ones.
    recurrent.linear_attn.A_log.data.fill_(3)
    for block in (attending, head.layer.mtp_block):
        block.self_attn.requires_grad_(False).o_proj.weight.mul_(0.1)
    optimizer = torch.optim.Adam([*model.parameters(), *head.layer.parameters()], 0.02, (0.8, 0.9), fused=True)
    slowing = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, _STEPS)
    for _ in range(_STEPS):
        texts = torch.tensor([text(*start, _LENGTH + 3) for start in torch.randint(SYMBOLS, (_TEXTS, 2)).tolist()])
        states = [model.get_decoder()(texts[:, :_LENGTH], use_cache=False).last_hidden_state]
        for depth in (1, 2):
            states.append(head.states(texts[:, depth : depth + _LENGTH], states[-1]))
        # The second token of a text cannot be predicted.
        logits = model.lm_head(torch.stack(states)[:, :, 1:])
        wanted = torch.stack([texts[:, depth + 2 : depth + 1 + _LENGTH] for depth in range(3)])
        optimizer.zero_grad()
        losses = functional.cross_entropy(logits.movedim(3, 1), wanted, reduction="none").mean((1, 2))
        # The model has the harder task, and a guess is right only if both have learnt theirs.
        (losses @ torch.tensor([1, 0.3, 0.3])).backward()
        optimizer.step()
        slowing.step()
    model.save_pretrained(folder)
    head.add_to(folder)
    return head
