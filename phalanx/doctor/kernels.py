"""A shard's self-check and its choosing of kernels, on made-up models."""

import json
from collections.abc import Callable, Collection
from typing import Any

from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.tuned import TunedOps
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.telemetry.tuning import describe_card
from phalanx.shard import models
from phalanx.shard.collectives.group import Group
from phalanx.shard.device.self_check import check_kernels
from phalanx.shard.device.tuner import Tuner
from phalanx.shard.reporter import Findings
from phalanx.shard.runner.runner import Runner
from phalanx.shard.weights.checkpoint import DummyCheckpoint

_VOCABULARY = 1000
_USUAL_LAYERS = 32
# The heads are those of one rank of an 8B model on four.
_QWEN = {
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 1536,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
_LAYER_OF_8B = _QWEN | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_SMALL = _QWEN | {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
_LAYERS = ["linear_attention", "full_attention"]
_DELTA_NET = _SMALL | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 2,
    "layer_types": _LAYERS,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_MAMBA = _SMALL | {
    "model_type": "nemotron_h",
    "num_hidden_layers": 3,
    "layers_block_type": [*_LAYERS, "moe"],
    "mamba_num_heads": 4,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 2,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "moe_shared_expert_intermediate_size": 128,
}
_MODELS = (
    (_QWEN, ""),
    (_QWEN | {"quantization_config": {"quant_method": "awq"}}, ""),
    ({"model_type": "gpt2", "n_embd": 256, "n_head": 2, "n_layer": 1, "n_positions": 32}, "int8"),
    (_SMALL | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2}, ""),
    (_SMALL | {"model_type": "gemma2"}, ""),
    (_SMALL | {"model_type": "olmo2"}, ""),
    (_DELTA_NET, ""),
    (_MAMBA, ""),
    (_SMALL | {"model_type": "lfm2", "num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, ""),
)


class _Failures(Findings):
    def __init__(self) -> None:
        super().__init__()
        self.reasons: dict[str, str] = {}
        self.paths: set[str] = set()

    def checking(self, path: str) -> None:
        self.paths.update(filter(None, [path]))

    def failed(self, path: str, reason: str) -> None:
        self.reasons[path] = reason


def self_check(new_ops: Callable[[Collection[str]], TunedOps]) -> tuple[list[str], dict[str, str]]:
    """The paths that passed, and those that failed with the reasons. `new_ops` takes the paths to avoid."""
    found = _Failures()
    for config, quantization in _MODELS:
        wanted = pb.Slice(size=1, max_model_len=32, max_num_batched_tokens=8, max_num_seqs=2, vocab_size=_VOCABULARY)
        wanted.config_json, wanted.quantization = json.dumps(config | {"vocab_size": _VOCABULARY}), quantization
        # As in a server, the model is loaded again until nothing more fails.
        while True:
            ops, specimens = new_ops(found.reasons), Specimens()
            runner = Runner(
                wanted, models.describe(wanted.config_json), DummyCheckpoint(lambda *_: None), ops, specimens
            )
            subject = runner.decoder.subject(specimens, _VOCABULARY)
            if not (failed := ops.unbuilt or check_kernels(ops, subject, found.checking)):
                break
            found.reasons |= failed
        runner.join(Group(), 1, pb.GraphChecks(avoided=found.reasons), found)
        while runner.lacks_graphs:
            runner.launch(pb.StepRequest(captures_graph=True)).wait()
        runner.leave()
    return sorted(found.paths - found.reasons.keys()), found.reasons


def choose(
    ops: TunedOps, wanted: pb.Slice, machine: pb.Machine, budget_s: float
) -> tuple[dict[str, Any], dict[str, str]]:
    """The card and its choices, as /status gives them, and the candidates that failed. `wanted` names the device."""
    config, tokens = (_LAYER_OF_8B, 2048) if wanted.gpu else (_QWEN, 128)
    wanted.MergeFrom(pb.Slice(size=1, max_model_len=8192, max_num_batched_tokens=tokens, max_num_seqs=128))
    wanted.config_json, wanted.vocab_size = json.dumps(config | {"vocab_size": _VOCABULARY}), _VOCABULARY
    specimens, model = Specimens(), models.describe(wanted.config_json)
    runner = Runner(wanted, model, DummyCheckpoint(lambda *_: None), ops, specimens)
    graph_tokens = max((size.tokens for size in runner.graph_sizes), default=0)
    # A real model has many such layers, so its weights stay in no cache.
    weight_bytes = _USUAL_LAYERS * runner.decoder.weight_bytes
    tuner = Tuner(ops, runner.decoder.subject(specimens, _VOCABULARY), wanted, machine, graph_tokens, weight_bytes)
    tuner.prepare(pb.Tuning(may_time=True, budget_s=budget_s), Findings())
    return describe_card(tuner.card, tuner.choices), ops.menus.passed_over
