import pytest
import torch

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.device.staging import Staging
from phalanx.shard.runner.graph_sizes import Size
from phalanx.shard.runner.inputs import InputBuffer
from phalanx.shard.runner.state_inputs import StateInputs
from tests.shard.stand_ins import greedy_step, packed

CPU = torch.device("cpu")
LIMITS = pb.Slice(max_num_seqs=6, max_num_batched_tokens=8, max_model_len=32, vocab_size=100)
GOOD = {"state_sources": packed(4, -1, 4), "state_stores": packed(0, 1, 4, 0, 2, 3)}


def fill(size=None, **fields):
    buffer = InputBuffer(LIMITS, 4, CPU, states=StateInputs(LIMITS, 5, CPU))
    step = greedy_step([[1, 2], [3], [4, 5]], [7, 1, 7], [[0], [1], [2]], step=1, **GOOD | fields)
    return buffer, buffer.fill(step, torch.zeros(0), Staging(CPU), size).states


def test_padding_and_made_up_inputs_name_no_state_at_the_addresses_of_a_real_step():
    buffer, real = fill(size := Size("prefill", 8, 5))
    assert (real.sources.tolist(), real.stores.tolist()) == ([4, -1, 4, -1, -1], [1, -1, 3, -1, 0, -1, -1, -1])
    assert real.query_starts.tolist() == [0, 2, 3, 5, 5, 5]
    buffer.made_up(Size("decode", 2, 2), 1, torch.zeros(0), Staging(CPU))
    buffer.made_up(size, 1, torch.zeros(0), Staging(CPU))
    assert (real.sources.tolist(), real.stores.tolist()) == ([-1] * 5, [-1] * 8)


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        ({"state_sources": b""}, "a source state for each sequence"),
        ({"state_stores": packed(0, 1, 4)}, "a state for each store"),
        ({"state_sources": packed(5, -1, 4)}, "out of range"),
        ({"state_sources": packed(4, -2, 4)}, "out of range"),
        ({"state_stores": packed(5, 0)}, "out of range"),
        ({"state_stores": packed(-1, 0)}, "out of range"),
        ({"state_stores": packed(0, 5)}, "out of range"),
        ({"state_stores": packed(0, -1)}, "out of range"),
        ({"state_stores": packed(0, 1, 0, 2)}, "twice"),
        ({"state_stores": packed(0, 1, 1, 1)}, "twice"),
        ({"state_stores": packed(1, 4)}, "reads it for another"),
        ({"state_sources": packed(4, -1, 2), "state_stores": packed(2, 4)}, "reads it for another"),
        ({"state_sources": packed(-1, -1, 4)}, "position 0"),
        ({"state_sources": packed(4, 2, 4)}, "position 0"),
    ],
)
def test_no_step_that_breaks_a_rule_of_states_reaches_a_kernel(wrong, reason):
    with pytest.raises(ValueError, match=reason):
        fill(**wrong)


def test_a_sequence_may_store_over_its_own_source():
    assert fill(state_sources=packed(4, -1, 2), state_stores=packed(1, 4, 3, 2))[1].stores.tolist() == [
        -1,
        4,
        -1,
        2,
        -1,
    ]
