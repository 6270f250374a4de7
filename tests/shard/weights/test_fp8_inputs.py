import pytest
import torch

from phalanx.kernels.tuned import TunedOps
from phalanx.shard.weights.checkpoint import DummyCheckpoint
from phalanx.shard.weights.matrices import Matrices
from phalanx.shard.weights.quantization.scheme import read_scheme

FP8, INT8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}
NVFP4 = {"type": "float", "num_bits": 4, "group_size": 16}
DYNAMIC = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def compressed(*groups):
    listed = {f"group_{n}": {"weights": own, "input_activations": inputs} for n, (own, inputs) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": listed}


def mixed(*algorithms):
    layers = {f"layers.{n}": {"quant_algo": algorithm} for n, algorithm in enumerate(algorithms)}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (DYNAMIC, True),
        ({"quant_method": "fp8", "activation_scheme": "static"}, True),
        ({"quant_method": "fp8"}, False),
        ({"quant_method": "fp8", "activation_scheme": "none"}, False),
        ({"quant_method": "fbgemm_fp8"}, True),
        (compressed((FP8, FP8)), True),
        (compressed((FP8, FP8), (NVFP4, NVFP4), (INT8, None)), True),
        (compressed((FP8, None)), False),
        (compressed((FP8, FP8), (FP8, None)), False),
        (compressed((FP8, INT8)), False),
        (compressed((INT8, FP8)), False),
        ({"quant_algo": "FP8"}, True),
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, True),
        ({"quant_algo": "FP8_PB_WO"}, False),
        ({"quant_algo": "NVFP4"}, False),
        (mixed("FP8", "NVFP4"), True),
        (mixed("FP8", "FP8_PB_WO"), False),
        (DYNAMIC | mixed("NVFP4"), True),
        (DYNAMIC | mixed("FP8_PB_WO"), False),
        ({"quant_method": "awq"}, False),
        (None, False),
    ],
)
def test_a_back_end_may_round_activations_only_if_every_fp8_module_was_made_for_that(settings, expected):
    ops = TunedOps(torch.device("cpu"), torch.bfloat16, torch.bfloat16, ())
    Matrices(DummyCheckpoint(lambda done, total: None), read_scheme({"quantization_config": settings}, ""), ops)
    assert ops.fp8_inputs is expected
