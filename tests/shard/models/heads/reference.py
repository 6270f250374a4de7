"""Tiny models with prediction heads, which are made of transformers' layers and saved under the published names.

The heads of DeepSeek and GLM are transformers' own `MtpLayer`. So are Qwen's: transformers does not load them, but
vLLM's source gives them the same form. Nemotron's has two blocks in place of that class's one.
"""

import copy
import re

import torch
from torch import nn
from transformers.masking_utils import create_causal_mask, create_compression_mask
from transformers.modeling_layers import MtpLayer

from tests.models import randomise_recurrent
from tests.shard.models.cases import save_case
from tests.shard.models.checkpoints import edit_config, edit_tensors

FAMILIES = (
    "qwen3_5",
    "deepseek_v32",
    "nemotron_h",
    "qwen3_5_moe",
    "qwen3_next",
    "deepseek_v3",
    "glm4_moe",
    "glm4_moe_lite",
    "glm_moe_dsa",
)
"""The first four have each kind of head and of layer between them."""
_QWEN = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "post_norm": "mtp.norm",
    "mtp_block": "mtp.layers.0",
}
_NEMOTRON = {
    **{name: f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")},
    "post_norm": "mtp.layers.1.final_layernorm",
    "mtp_block": "mtp.layers",
}


class _NemotronBlocks(nn.ModuleList):
    def forward(self, x, attention_mask, **_):
        return self[1](self[0](x, attention_mask=attention_mask))


class ReferenceHead:
    def __init__(self, model):
        self.model, self._base = model, model.get_decoder()
        config, blocks = copy.deepcopy(model.config.get_text_config()), self._base.layers
        family, count = config.model_type, len(blocks)
        if family == "nemotron_h":
            config.rms_norm_eps, norm, self._names = config.layer_norm_epsilon, self._base.norm_f, _NEMOTRON
            kinds = config.layers_block_type
            block = _NemotronBlocks(copy.deepcopy(blocks[kinds.index(kind)]) for kind in ("full_attention", "moe"))
        else:
            norm, first = self._base.norm, f"model.layers.{count}"
            after = {name: f"{first}.{name}" for name in ("enorm", "hnorm", "eh_proj")}
            after |= {"post_norm": f"{first}.shared_head.norm", "mtp_block": first}
            self._names = _QWEN if family.startswith("qwen") else after
            # The first attention is the one that always has an indexer, and the last MLP always has the experts.
            block = copy.deepcopy(next(each for each in blocks if hasattr(each, "self_attn")))
            block.mlp = copy.deepcopy(blocks[-1].mlp)
        # GLM-5's layer also returns its selection.
        block.register_forward_hook(lambda block, inputs, output: output[0] if isinstance(output, tuple) else output)
        self.layer = MtpLayer(config, lambda *_: block, type(norm), 0).eval()
        with torch.no_grad():
            for name, parameter in self.layer.named_parameters():
                if parameter.dim() > 1:
                    parameter.normal_(0, config.initializer_range)
                elif "norm" in name:
                    parameter.add_(torch.randn_like(parameter) * 0.2)
            randomise_recurrent(self.layer)

    def states(self, token_ids, hidden):
        """[B, T], [B, T, hidden size] -> [B, T, hidden size]. Each token comes with the state that predicted it."""
        embedded, length = self.model.get_input_embeddings()(token_ids), token_ids.shape[1]
        # transformers counts from 1 and Phalanx from 0, and RoPE depends only on distances.
        positions = torch.arange(1, length + 1).expand(token_ids.shape)
        create_mask = (
            create_compression_mask if hasattr(config := self.layer.config, "index_topk") else create_causal_mask
        )
        mask = create_mask(config=config, inputs_embeds=embedded, attention_mask=None, cache=None)
        axes = positions.expand(3, -1, -1) if "qwen3_5" in config.model_type else positions
        rotary = getattr(self._base, "rotary_emb", None)
        return self.layer(embedded, hidden, rotary(embedded, axes) if rotary else None, mask, positions, None)

    def tensors(self):
        """With a tensor for each expert, as published."""
        tensors = {}
        for name, values in self.layer.state_dict().items():
            module, _, rest = name.partition(".")
            name = f"{self._names[module]}.{rest}"
            if not (stacked := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name)):
                tensors[name] = values.clone()
                continue
            kinds = stacked[2].split("_")
            for expert, matrix in enumerate(values):
                for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                    tensors[f"{stacked[1]}.{expert}.{kind}_proj.weight"] = part.clone()
        return tensors

    def add_to(self, folder):
        edit_tensors(folder, lambda tensors: tensors | self.tensors())
        is_qwen = self._names is _QWEN
        edit_config(folder, **{"mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers": 1})


def save_with_head(folder, case, **overrides):
    head = ReferenceHead(save_case(folder, case, **overrides)[0])
    head.add_to(folder)
    return head
