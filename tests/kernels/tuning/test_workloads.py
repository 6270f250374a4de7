"""Each workload agrees with a right kernel, and tells it from a wrong one. The native CPU kernels stand for any."""

import pytest
import torch

from phalanx.kernels.checks.judge import Disagreement
from phalanx.kernels.checks.subject import ExpertSpecimens, Specimen, Specimens, Subject
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.latent import IndexerShape, LatentShape
from phalanx.kernels.low_rank import LowRankShape
from phalanx.kernels.recurrent import StateHeads
from phalanx.kernels.tuned import TunedOps
from phalanx.kernels.tuning import steps
from phalanx.kernels.tuning.workload import StepLimits
from phalanx.kernels.tuning.workloads import workloads
from phalanx.shard.weights.quantization.rounding import quantize


def subject_of(ops):
    specimens, generator = Specimens(), torch.Generator().manual_seed(0)
    matrix = quantize(torch.randn(48, 64, generator=generator), 8, 32, slice(0, 64))
    specimens.add_matrix(ops.pack_quantized(matrix), matrix)
    for shape in ((32, 64), (64, 16)):
        matrices = torch.randn(6, *shape, generator=generator)
        experts = ops.pack_experts(((matrix, None) for matrix in matrices), 6)
        by_id = {index: Specimen.of(experts.weights[index], matrices[index], None) for index in (0, 3, 5)}
        specimens.experts[shape] = ExpertSpecimens(experts, by_id)
    recurrent = frozenset({(4, StateHeads(2, 0, 2, 16, 16))})
    return Subject(
        *(specimens, 64, 1e-6, False, ("silu_gate", ()), 50),
        up_widths=frozenset({32}),
        heads=frozenset({(4, 2, 16)}),
        scale=0.25,
        windows=frozenset({0, 40}),
        has_sinks=True,
        biased_routers=frozenset({(6, 2, 1, 1)}),
        latents=frozenset({LatentShape(2, 16, 16, 32, 16, is_sparse) for is_sparse in (False, True)}),
        indexers=frozenset({IndexerShape(2, 16, 8, 24)}),
        delta_rules=recurrent,
        scans=recurrent,
        low_ranks=frozenset({LowRankShape(64, (32, 16))}),
    )


@pytest.mark.parametrize("fp8", [False, True])
def test_every_op_has_workloads_that_judge_it(fp8):
    ops = CpuOps(torch.float32, 1, fp8_cache=fp8)
    ops.ops_with_menus, ops.fp8_inputs = TunedOps.ops_with_menus, fp8
    found = workloads(ops, subject_of(ops), StepLimits(45, 5, 150, graph_tokens=32))
    assert {workload.op for workload in found} == set(TunedOps.ops_with_menus)
    for workload in found:
        for tokens in workload.sizes[0], workload.sizes[-1]:
            call = workload.call(tokens)
            call.check(result := call.run(), False)
            assert torch.equal(call.run(), result) and min(call.moved_bytes, call.flops) > 0
            if call.last_alone:
                alone = call.last_alone()
                assert torch.equal(alone, result[-len(alone) :])
            with pytest.raises(Disagreement):
                call.check(result.roll(1, 1), True)
        workload.release()


def test_the_cpus_candidates_give_the_bits_of_the_default():
    ops = CpuOps(torch.bfloat16, 2)
    for workload in workloads(ops, subject_of(ops), StepLimits(128, 5, 150)):
        for call in map(workload.call, workload.sizes):
            expected, (case, _) = call.run(), ops.menus.last_asked
            for candidate in ops.menus.offers[case]:
                with ops.menus.forcing(candidate):
                    assert torch.equal(call.run(), expected)


@pytest.mark.parametrize("limits", [StepLimits(8192, 512, 131072), StepLimits(2048, 1, 4096), StepLimits(512, 256, 2)])
def test_made_up_steps_keep_within_the_context(limits):
    for plan, most in ((steps.decodes, limits.sequences), (steps.prefill, limits.tokens)):
        for tokens in 1, min(9, most), min(33, most), most:
            sequences = plan(tokens, limits, min(2048, limits.context // 2))
            assert sum(each.queries for each in sequences) == tokens
            assert all(0 < each.queries <= each.context <= limits.context for each in sequences)
