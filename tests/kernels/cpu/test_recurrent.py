from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import pytest
import torch
from torch.testing import assert_close

from phalanx.kernels.recurrent import Convolution, DeltaRule, GroupNorm, SelectiveScan, StateHeads, StateLayout

OPS = ["convolve", "gated_convolve", "delta_rule", "selective_scan"]
# A head of 85 columns has whole strips, a whole vector and a part of one, in each instruction set.
ODD = StateHeads(count=5, first=2, per_group=3, key_size=19, value_size=85)
HEADS = [StateHeads(1, 0, 1, 1, 1), ODD, StateHeads(2, 0, 2, 128, 128)]


@dataclass
class Case:
    op: str
    inputs: list
    weights: object
    state_shape: tuple

    @classmethod
    def random(cls, op, tokens, heads=ODD, taps=4):
        count, channels = heads.count, heads.channels
        if op.endswith("convolve"):
            convolution = Convolution(torch.randn(taps, channels), torch.randn(channels) if taps % 2 else None)
            width = channels + 7 if op == "convolve" else 3 * channels
            return cls(op, [torch.randn(tokens, width)], convolution, (taps - 1, channels))
        shared = heads, torch.rand(count) / 4, torch.randn(count)
        if op == "delta_rule":
            rule, scalars = DeltaRule(*shared, torch.randn(heads.value_size), 0.01), 2
        else:
            rule, scalars = SelectiveScan(*shared, torch.randn(count), (0.1, 2)), 1
        widths = channels, channels + count * (heads.value_size + scalars)
        inputs = [torch.randn(tokens, width) for width in widths]
        return cls(op, inputs, rule, (count, heads.key_size, heads.value_size))

    def blank(self, count):
        return torch.full((count, *self.state_shape), torch.nan)

    def run(self, ops, states, *sequences):
        """Each sequence is its rows of the inputs, its source, and its stores by row."""
        rows = [row for own, _, _ in sequences for row in own]
        inputs = [each[rows] for each in self.inputs]
        return getattr(ops, self.op)(*inputs, self.weights, states, layout_of(*sequences))


def layout_of(*sequences):
    starts = list(accumulate((len(rows) for rows, _, _ in sequences), initial=0))
    stores = [stores.get(row, -1) for rows, _, stores in sequences for row in rows]
    parts = starts, [source for _, source, _ in sequences], stores
    return StateLayout(*(torch.tensor(part, dtype=torch.int32) for part in parts))


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=1e-5, atol=2e-5 * float(expected.nan_to_num().std()), equal_nan=True)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("heads", "taps"), list(zip(HEADS, (2, 3, 4), strict=True)))
def test_results_and_states_match_the_reference(float_ops, reference, op, heads, taps):
    case = Case.random(op, 80, heads, taps)
    ours = case.blank(9)
    ours[:2].normal_()
    theirs = ours.clone()
    step = [
        (range(70), 0, {0: 0, 31: 2, 69: 3}),
        (range(0), 1, {}),
        (range(70, 74), 1, {70: 4, 71: 5, 72: 6}),
        (range(74, 75), 1, {}),
        (range(75, 80), -1, {76: 7}),
    ]
    assert_near(case.run(float_ops, ours, *step), case.run(reference, theirs, *step))
    assert_near(ours, theirs)


@pytest.mark.parametrize("op", OPS[:2])
def test_a_convolution_of_width_one_has_no_state(float_ops, reference, op):
    case, sequence = Case.random(op, 3, taps=1), (range(3), 0, {2: 0})
    assert_near(case.run(float_ops, case.blank(1), sequence), case.run(reference, case.blank(1), sequence))


@pytest.mark.parametrize("op", OPS[2:])
def test_extreme_steps_and_zero_keys_match_the_reference(float_ops, reference, op):
    case = Case.random(op, 40)
    case.inputs[1][:, -ODD.count :] = torch.linspace(-120, 120, 40)[:, None]
    case.inputs[0][::7] = 0
    if op == "selective_scan":
        case.weights = replace(case.weights, step_limits=(0, torch.inf))
    ours, theirs = (case.run(ops, case.blank(1), (range(40), -1, {})) for ops in (float_ops, reference))
    assert ours.isfinite().all()
    assert_near(ours, theirs)


@pytest.mark.parametrize("op", OPS)
def test_no_bit_depends_on_chunks_stores_batch_or_threads(float_ops, new_ops, op):
    case = Case.random(op, 75)
    every = case.blank(75)
    whole = case.run(new_ops(torch.float32, 1), every, (range(75), -1, {row: row for row in range(75)}))
    assert whole.isfinite().all()
    for cuts in ([0, 75], [0, 1, 2, 3, 36, 37, 75], [0, 32, 64, 66, 75]):
        states = case.blank(3)
        for start, stop in pairwise(cuts):
            others = (range(5, 8), -1, {7: 1}), (range(1), -1, {0: 2})
            own = range(start, stop), 0 if start else -1, {stop - 1: 0}
            assert torch.equal(case.run(float_ops, states, others[0], own, others[1])[3:-1], whole[start:stop])
            assert torch.equal(states[0], every[stop - 1])


@pytest.mark.parametrize("op", OPS[2:])
def test_no_bit_depends_on_how_ranks_split_the_heads(float_ops, op):
    heads, sequence = StateHeads(6, 0, 3, 19, 85), (range(35), -1, {34: 0})
    case = Case.random(op, 35, heads)
    whole = case.run(float_ops, states := case.blank(1), sequence).view(35, 6, 85)
    queries, keys, values = case.inputs[0].tensor_split([38, 76], 1)
    gates, *scalars = case.inputs[1][:, heads.channels :].tensor_split(list(range(6 * 85, 6 * 87, 6)), 1)
    for start, stop in pairwise([0, 1, 5, 6]):
        own = replace(heads, count=stop - start, first=start)
        shared, columns = slice(19 * own.groups.start, 19 * own.groups.stop), slice(85 * start, 85 * stop)
        convolved = torch.cat([queries[:, shared], keys[:, shared], values[:, columns]], 1)
        projected = torch.cat([convolved, gates[:, columns], *(part[:, start:stop] for part in scalars)], 1)
        names = {"rates", "step_biases", "skips"} & vars(case.weights).keys()
        by_head = {name: getattr(case.weights, name)[start:stop] for name in names}
        rank = Case(op, [convolved, projected], replace(case.weights, heads=own, **by_head), (own.count, 19, 85))
        assert torch.equal(rank.run(float_ops, held := rank.blank(1), sequence), whole[:, start:stop].flatten(1))
        assert torch.equal(held, states[:, start:stop])


@pytest.mark.parametrize("op", OPS)
def test_a_replay_follows_a_new_layout(float_ops, op):
    case, layout = Case.random(op, 6), layout_of((range(1), -1, {}), (range(1, 6), -1, {}))
    states = case.blank(3)
    states[1].normal_()
    expected_states, step = states.clone(), ((range(4), 1, {1: 0, 3: 1}), (range(4, 6), -1, {5: 2}))
    replay = float_ops.capture(lambda: getattr(float_ops, op)(*case.inputs, case.weights, states, layout))
    for name, values in vars(layout_of(*step)).items():
        getattr(layout, name).copy_(values)
    assert torch.equal(replay(), case.run(float_ops, expected_states, *step))
    assert torch.equal(states, expected_states)


@pytest.mark.parametrize("op", OPS)
def test_tensors_that_do_not_fit_are_refused(float_ops, op):
    case, sequence = Case.random(op, 2), (range(2), -1, {})
    with pytest.raises(ValueError, match="states must be"):
        case.run(float_ops, case.blank(1)[..., 1:].contiguous(), sequence)
    case.inputs[-1] = case.inputs[-1][:, :9]
    with pytest.raises(ValueError, match=r"x has 9 columns|projected must be"):
        case.run(float_ops, case.blank(1), sequence)


def test_a_group_norm_has_the_same_bits_on_any_split(float_ops, reference):
    x, norm = torch.randn(9, 6 * 21), GroupNorm(StateHeads(6, 0, 3, 1, 21), torch.randn(6 * 21), 0.01)
    squares = float_ops.head_squares(x, torch.arange(6).int(), 21)
    float_ops.norm_groups(whole := x.clone(), norm, squares)
    reference.norm_groups(expected := x.clone(), norm, squares)
    assert_close(whole, expected)
    for start, stop in pairwise([0, 1, 5, 6]):
        own = slice(21 * start, 21 * stop)
        share = GroupNorm(replace(norm.heads, first=start, count=stop - start), norm.weights[own], norm.eps)
        float_ops.norm_groups(part := x[:, own].contiguous(), share, squares)
        assert torch.equal(part, whole[:, own])
