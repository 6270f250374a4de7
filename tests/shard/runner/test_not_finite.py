"""A runner reports logits that are not finite, and NaN never crosses from one sequence to another."""

import pytest
import torch

from phalanx.kernels.cpu import _native
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from tests.models import save_tiny_llama
from tests.shard.models.cases import save_case
from tests.shard.models.ranks import Ranks
from tests.shard.runner.not_finite import check_only_the_bad_sequence_is_spoiled, damage
from tests.shard.stand_ins import GraphSafeOps, greedy_step, new_runner, packed, stand_in_for_graphs

CPU = torch.device("cpu")


@pytest.mark.parametrize(("case", "quantization"), [("olmo2", "int8"), ("gpt_oss", ""), ("gemma2", "")])
def test_cpu_kernels_and_the_reference(tmp_path, monkeypatch, case, quantization):
    save_case(tmp_path, case, tie_word_embeddings=False)
    damage(tmp_path)
    for instruction_set in _native.instruction_sets():
        ops = CpuOps(torch.bfloat16, 1, instruction_set=instruction_set)
        check_only_the_bad_sequence_is_spoiled(tmp_path, ops, quantization=quantization)
    check_only_the_bad_sequence_is_spoiled(tmp_path, ReferenceOps(CPU, torch.float32), 1e-4)
    stand_in_for_graphs(monkeypatch)
    check_only_the_bad_sequence_is_spoiled(tmp_path, GraphSafeOps(CPU, torch.float32), 1e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_logit_is_enough_even_if_a_mask_rules_its_token_out(tmp_path, value):
    save_tiny_llama(tmp_path)
    damage(tmp_path, 200, "lm_head.weight", value)
    runner = new_runner(tmp_path, CpuOps(torch.float32, 1))
    runner.join(Group(), 6)
    step = greedy_step([[n] for n in range(6)], [1] * 6, [[n] for n in range(6)], awaits_masks=True)
    logits = (launched := runner.launch(step)).logits[:, 200].tolist()
    runner.sample(launched, pb.Masks(samples=packed(*range(6)), bits=(b"\x02" + bytes(35)) * 6))
    expected = [1 if logit == -torch.inf else -1 for logit in logits]
    assert launched.wait().token_ids == expected and -1 in expected


def test_an_extreme_repetition_penalty_leaves_the_logits_finite(tiny):
    with Ranks(tiny, 1) as ranks:
        outputs = [
            ranks.generate([range(30, 60)], 8, repetition_penalty=penalty, temperature=0)[0][0].output
            for penalty in (1e-20, 1e-300)
        ]
    assert outputs[0] == outputs[1]
