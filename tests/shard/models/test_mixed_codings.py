"""GPTQ checkpoints whose `dynamic` rules give some modules other bits or groups, or leave them dense."""

import re

import pytest
import torch

from phalanx.errors import ConfigError
from phalanx.kernels.quantized import Quantized
from phalanx.shard.weights.matrices import fuse
from phalanx.shard.weights.quantization.packed import column_groups
from phalanx.shard.weights.quantization.scheme import Scheme
from tests.kernels.cases import random_coded
from tests.packing import pack, round_to_nearest
from tests.shard.models.cases import save_case
from tests.shard.models.test_formats import SIZES, check_all, rewrite

RULES = {
    r"+:.*\.0\..*(gate|k)_proj": {"bits": 8, "group_size": 32},
    r".*\.0\..*down_proj": {"group_size": -1},
    r"-:.*\.1\..*(v_proj|experts\.2\.up_proj)": {},
    r".*\.1\..*experts\.3\.down_proj": {"bits": 8},
    r".*\.2\..*(q_proj|experts\.1\.gate_proj)": {"desc_act": True},
}


@pytest.mark.parametrize("has_g_idx", [True, False])
def test_each_module_is_read_with_its_own_settings(tmp_path, has_g_idx):
    save_case(tmp_path, "qwen3_moe", num_hidden_layers=3, intermediate_size=128, moe_intermediate_size=128, **SIZES)
    usual, used = {"bits": 4, "group_size": 64}, set()

    def change(tensors):
        packed, dense = dict(tensors), dict(tensors)
        for name in (name for name in tensors if name.endswith("_proj.weight")):
            used.add(rule := next((r for r in RULES if re.match(r.lstrip("+-:"), name)), ""))
            if rule.startswith("-:"):
                continue
            settings = usual | RULES.get(rule, {})
            groups = torch.arange(128) // (settings["group_size"] % 129)
            groups = groups[torch.randperm(128)] if has_g_idx and settings.get("desc_act") else groups
            *parts, dense[name] = round_to_nearest(packed.pop(name), groups, settings["bits"])
            for key, part in pack("gptq_v2", *parts, groups, settings["bits"]).items():
                packed |= {name.replace("weight", key): part} if has_g_idx or key != "g_idx" else {}
        return packed, dense

    model = rewrite(tmp_path, change, quant_method="gptq", checkpoint_format="gptq_v2", dynamic=RULES, **usual)
    assert used == {"", *RULES}
    check_all(model, tmp_path)


@pytest.mark.parametrize(
    ("codings", "bits"),
    [(("int4", "int8"), 8), (("int4", "dense"), None), (("float4", "float8"), None), (("int8", "float8"), None)],
)
def test_fusing_changes_no_value_and_keeps_the_codes_where_it_can(codings, bits):
    parts = [random_coded(8, 128, coding) for coding in codings]
    fused, *values = (x.dense() if isinstance(x, Quantized) else x for x in (fuse(parts), *parts))
    assert torch.equal(fused, torch.cat(values))
    assert getattr(fuse(parts), "bits", None) == bits


def test_groups_that_the_tensors_leave_open_are_not_guessed():
    class TwoGroups:
        has, layout = staticmethod(lambda name: False), staticmethod(lambda name: torch.empty(2, 8))

    with pytest.raises(ConfigError, match="both 96 and 128"):
        column_groups(TwoGroups(), Scheme("gptq", 4, 128, other_group_sizes=frozenset([96])), "m", 192)
