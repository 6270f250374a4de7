"""The self-check of the ops that hybrid models add."""

import pytest
import torch

from phalanx.kernels.checks.subject import Specimens, Subject
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.cpu.stream import Stream
from phalanx.kernels.recurrent import StateHeads
from phalanx.shard.collectives.group import Group
from phalanx.shard.device.self_check import check_kernels
from tests.shard.models.cases import save_case
from tests.shard.planted import plant
from tests.shard.stand_ins import greedy_step, packed, self_check

SUBJECT = Subject(
    Specimens(),
    hidden_size=40,
    norm_eps=1e-5,
    layer_norm=False,
    activation=("squared_relu", ()),
    vocab_size=50,
    up_widths=frozenset([24]),
    biased_routers=frozenset([(16, 3, 4, 2), (512, 22, 1, 1)]),
    gated_widths=frozenset([24]),
    delta_rules=frozenset([(4, StateHeads(3, 1, 2, 8, 12))]),
    scans=frozenset([(4, StateHeads(4, 2, 3, 16, 6))]),
    short_convolutions=frozenset([(3, 20)]),
)
STATEFUL = ["convolve", "gated_convolve", "delta_rule", "selective_scan"]
STATELESS = ["norm_groups", "head_squares", "sigmoid_gate", "squared_relu", "float_linear", "join_columns"]


def failures(avoided=(), dtype=torch.float32):
    return list(check_kernels(CpuOps(dtype, 1, avoided=avoided), SUBJECT, lambda _: None))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_sound_kernels_pass(dtype):
    assert failures(dtype=dtype) == []


@pytest.mark.parametrize("kernel", [*STATEFUL, *STATELESS, "route_biased"])
def test_a_wrong_result_is_found_and_the_safe_path_passes(monkeypatch, kernel):
    plant(monkeypatch.setattr, kernel, lambda out: out.copy_(out * 1.05))
    assert failures() == [kernel]
    assert failures([kernel]) == []


def ignores_sources(num_states, sources, stores):
    return torch.full_like(sources, -1), stores


def reads_instead_of_zeros(num_states, sources, stores):
    return sources.clamp(min=0), stores


def skips_the_saved_state(num_states, sources, stores):
    return sources, stores.index_fill(0, torch.tensor(15), -1) if len(stores) > 15 else stores


def stores_a_stray_state(num_states, sources, stores):
    return sources, stores.index_fill(0, torch.tensor(-1), num_states - 1) if stores[-1] < 0 else stores


@pytest.mark.parametrize("kernel", STATEFUL)
@pytest.mark.parametrize(
    "fault", [ignores_sources, reads_instead_of_zeros, skips_the_saved_state, stores_a_stray_state]
)
def test_a_kernel_that_mishandles_states_is_found(monkeypatch, kernel, fault):
    call = Stream.call

    def wrong(stream, name, *arguments, **options):
        if name == kernel:
            *before, states, sequences, starts, sources, stores, out = arguments
            arguments = *before, states, sequences, starts, *fault(len(states), sources, stores), out
        call(stream, name, *arguments, **options)

    monkeypatch.setattr(Stream, "call", wrong)
    assert failures() == [kernel]


def logprobs(runner):
    runner.join(Group(), 4 * (groups := runner.decoder.cache_plan.groups), num_states=2)
    prefill = [range(20), [5]], [20, 1], packed(-1, -1), packed(19, 0, 20, 1)
    decode = [[7], [8]], [21, 2], packed(0, 1), packed(0, 0, 1, 1)
    found = []
    for tokens, lengths, sources, stores in (prefill, decode):
        step = greedy_step(tokens, lengths, [[0, 1], [2]], groups=groups, state_sources=sources, state_stores=stores)
        found += [entry.logprob for entry in runner.launch(step).wait().logprobs]
    return found


@pytest.mark.parametrize("case", ["qwen3_5", "nemotron_h", "lfm2"])
def test_every_kernel_of_a_hybrid_is_tried_and_the_safe_paths_serve_it(tmp_path, monkeypatch, case):
    save_case(tmp_path, case)
    called, call = set(), Stream.call

    def noted(stream, name, *arguments, **options):
        called.add(name)
        call(stream, name, *arguments, **options)

    monkeypatch.setattr(Stream, "call", noted)
    runner, failed = self_check(tmp_path, CpuOps(torch.float32, 1))
    tried = called.copy()
    called.clear()
    expected = logprobs(runner)
    assert failed == {} and len(expected) == 4
    assert called.intersection(STATEFUL) and called <= tried
    runner, failed = self_check(tmp_path, CpuOps(torch.float32, 1, avoided=[*STATEFUL, *STATELESS, "route_biased"]))
    assert failed == {}
    assert logprobs(runner) == pytest.approx(expected, abs=1e-4)
