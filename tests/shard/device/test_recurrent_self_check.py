"""The self-check of the ops that hybrid models add, on a made-up model that uses them all."""

import pytest
import torch

from phalanx.kernels.checks.subject import Specimens, Subject
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.cpu.stream import Stream
from phalanx.kernels.recurrent import StateHeads
from phalanx.shard.device.self_check import check_kernels
from tests.shard.planted import plant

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
