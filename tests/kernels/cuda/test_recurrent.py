"""The kernels that keep a state: against the reference, and against themselves however a step is cut."""

import dataclasses

import pytest
import torch

from phalanx.kernels.recurrent import StateHeads
from tests.kernels.cuda.compare import assert_matches, reference
from tests.kernels.cuda.mixers import (
    CONVOLUTIONS,
    SCANS,
    OpInputs,
    convolution_inputs,
    scan_inputs,
    small_inputs,
    state_layout,
)

pytestmark = pytest.mark.gpu
each_op = pytest.mark.parametrize("op", [*CONVOLUTIONS, *SCANS])
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32

# A long chunk that stores over its source midway; a decode; no rows; a new prompt; two sequences with one source;
# draft tokens whose first row stores over the source; no rows again. Two rows of padding follow.
LENGTHS = [19, 1, 0, 2, 1, 2, 4, 0]
SOURCES = [0, 1, -1, -1, 2, 2, 3, -1]
STORES = {1: 4, 16: 0, 18: 5, 19: 1, 21: 6, 24: 7, 25: 3, 26: 8, 28: 9}
TOKENS, STATES = sum(LENGTHS) + 2, 11


def check(ops, inputs, offset):
    for part in inputs.rows:
        part[sum(LENGTHS) :] = torch.nan
    inputs.states[4:] = torch.nan
    actual, expected = (inputs.run(each, LENGTHS, SOURCES, STORES, offset) for each in (ops, reference(ops.dtype)))
    assert expected[0].isfinite().all() and expected[1][:10].isfinite().all()
    for ours, theirs in zip(actual, expected, strict=True):
        assert_matches(ours, theirs)


@pytest.mark.parametrize("op", CONVOLUTIONS)
@pytest.mark.parametrize(
    ("dtype", "taps", "channels", "unread", "offset"),
    [
        (F16, 4, 1040, 8, 0),
        (BF16, 3, 64, 3, 0),
        (F32, 4, 64, 4, 1),
        (F16, 2, 131, 0, 0),
        (F32, 11, 8, 0, 0),
        (F32, 1, 5, 1, 0),
    ],
    ids=str,
)
def test_convolutions(make_ops, op, dtype, taps, channels, unread, offset):
    inputs = convolution_inputs(op, dtype, TOKENS, STATES, taps, channels, unread, has_bias=taps != 3)
    check(make_ops(dtype), inputs, offset)


@pytest.mark.parametrize(
    ("op", "dtype", "heads", "offset"),
    [
        ("delta_rule", BF16, StateHeads(1, 0, 1, 128, 128), 0),
        ("delta_rule", F32, StateHeads(5, 2, 3, 7, 5), 0),
        ("delta_rule", F32, StateHeads(1, 1, 2, 130, 36), 1),
        ("delta_rule", F16, StateHeads(1, 0, 1, 260, 6), 0),
        ("selective_scan", BF16, StateHeads(2, 7, 8, 128, 64), 0),
        ("selective_scan", F16, StateHeads(1, 0, 1, 256, 80), 0),
        ("selective_scan", F32, StateHeads(4, 1, 2, 9, 3), 0),
        ("selective_scan", F32, StateHeads(1, 0, 1, 512, 20), 1),
    ],
    ids=lambda value: f"{value.key_size}x{value.value_size}" if isinstance(value, StateHeads) else str(value),
)
def test_scans(make_ops, op, dtype, heads, offset):
    check(make_ops(dtype), scan_inputs(op, dtype, TOKENS, STATES, heads), offset)


@pytest.mark.parametrize("op", SCANS)
def test_extreme_steps_and_keys_of_zeros_give_finite_results(make_ops, op):
    inputs = small_inputs(op, F32, TOKENS, STATES)
    if op == "selective_scan":
        inputs.parameters = dataclasses.replace(inputs.parameters, step_limits=(0, torch.inf))
    convolved, projected = inputs.rows
    convolved[3:5, :24], projected[4, -2:], projected[5, -2:] = 0, 200, -200
    check(make_ops(F32), inputs, 0)


@pytest.mark.parametrize("op", SCANS)
def test_keys_too_large_for_the_registers_are_refused(make_ops, op):
    inputs = scan_inputs(op, F32, 1, 1, StateHeads(1, 0, 1, 513, 4))
    with pytest.raises(ValueError, match=f"{op} takes keys of up to 512 numbers, and this model's have 513"):
        inputs.run(make_ops(F32), [1], [0], {})


@each_op
def test_no_bit_depends_on_chunks_the_batch_or_the_stored_rows(make_ops, op):
    tokens, ops = 24, make_ops(F32)
    inputs = small_inputs(op, F32, tokens, tokens + 1)
    whole, after_each = inputs.run(ops, [tokens], [tokens], {row: row for row in range(tokens)})
    assert torch.equal(inputs.run(ops, [tokens], [tokens], {})[0], whole)

    for start, stop in (0, 1), (1, 3), (3, 4), (4, 7), (7, 24):
        # Behind another sequence, misaligned so that no vector is used, and stored over the source.
        step = inputs.take([9, 8, 7, *range(start, stop)])
        out, inputs.states = step.run(ops, [3, stop - start], [-1, tokens], {2 + stop - start: tokens}, offset=1)
        assert torch.equal(out[3:], whole[start:stop])
        assert torch.equal(inputs.states[tokens], after_each[stop - 1])


@pytest.mark.parametrize("op", CONVOLUTIONS)
@pytest.mark.parametrize("overwriting_row", [0, 1, 2, 3, 40])
def test_any_row_may_store_over_a_convolutions_source(make_ops, op, overwriting_row):
    ops, inputs = make_ops(F16), small_inputs(op, F16, 41, 42)
    stores = {row: row for row in range(41)}
    expected, after_each = inputs.run(ops, [41], [41], stores)
    out, states = inputs.run(ops, [41], [41], stores | {overwriting_row: 41})
    assert torch.equal(out, expected)
    assert torch.equal(states[list((stores | {overwriting_row: 41}).values())], after_each[:41])


def share_of(inputs, first, stop):
    """What a rank with these value heads has."""
    whole = inputs.parameters.heads
    heads = dataclasses.replace(whole, first=first, count=stop - first)
    own, groups = slice(first, stop), slice(heads.groups.start, heads.groups.stop)
    convolved, projected = inputs.rows
    keys_width, values_width = len(whole.groups) * whole.key_size, whole.count * whole.value_size
    *shared, values = convolved.split([keys_width, keys_width, values_width], 1)
    gates, scalars = projected[:, whole.channels :].tensor_split([values_width], 1)
    parts = [part.unflatten(1, (-1, whole.key_size))[:, groups] for part in shared]
    parts += [part.unflatten(1, (whole.count, -1))[:, own] for part in (values, gates)]
    parts.append(scalars.unflatten(1, (-1, whole.count))[..., own])
    projected = torch.cat([part.flatten(1) for part in parts], 1)
    vectors = {
        name: value[own] for name, value in vars(inputs.parameters).items() if name in ("rates", "step_biases", "skips")
    }
    parameters = dataclasses.replace(inputs.parameters, heads=heads, **vectors)
    return OpInputs(inputs.op, [projected[:, : heads.channels], projected], parameters, inputs.states[:, own])


@pytest.mark.parametrize("op", SCANS)
def test_no_bit_depends_on_the_split_of_heads(make_ops, op):
    ops, inputs = make_ops(F32), scan_inputs(op, F32, 3, 2, StateHeads(6, 0, 3, 10, 6))
    step = ops, [3], [0], {2: 1}
    outs, states = zip(*(share_of(inputs, *own).run(*step) for own in [(0, 1), (1, 5), (5, 6)]), strict=True)
    assert all(map(torch.equal, (torch.cat(outs, 1), torch.cat(states, 1)), inputs.run(*step)))


@each_op
def test_launches_depend_on_shapes_alone(make_ops, monkeypatch, op):
    """Tensors on the meta device have shapes and no contents, so whatever would wait for the GPU raises."""
    ops, launches = make_ops(F16), []
    monkeypatch.setattr(ops._context, "launch", lambda name, *_: launches.append(name))
    layout = state_layout(LENGTHS, SOURCES, STORES, TOKENS)
    getattr(ops, op)(*small_inputs(op, F16, TOKENS, STATES).arguments("meta", layout))
    assert launches == [op, *["delta_norm"] * (op == "delta_rule")]


@each_op
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU: the emulator has no graphs")
def test_a_graph_captured_on_padding_replays_decodes_and_prefills(make_ops, op):
    ops, inputs, count = make_ops(F16), small_inputs(op, F16, TOKENS, STATES), len(LENGTHS)
    arguments = inputs.arguments(ops.device, state_layout([0] * count, [-1] * count, {}, TOKENS))
    getattr(ops, op)(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = getattr(ops, op)(*arguments)
    for step in (LENGTHS, SOURCES, STORES), ([1] * count, range(count), {row: row for row in range(count)}):
        for name, value in vars(state_layout(*step, TOKENS)).items():
            getattr(arguments[-1], name).copy_(value)
        graph.replay()
        expected, inputs.states = inputs.run(ops, *step)
        assert torch.equal(out[: len(expected)].cpu(), expected)
        assert torch.equal(arguments[-2].cpu(), inputs.states)


@each_op
def test_a_nan_stays_in_its_sequence(make_ops, op):
    ops, inputs = make_ops(F16), small_inputs(op, F16, 6, 2)
    step = ops, [3, 3], [0, 1], {2: 0, 5: 1}
    clean, clean_states = inputs.run(*step)
    for part in inputs.rows:
        part[2] = torch.nan
    out, states = inputs.run(*step)
    assert out[2].isnan().all() and states[0].isnan().any()
    assert torch.equal(out[[0, 1, 3, 4, 5]], clean[[0, 1, 3, 4, 5]])
    assert torch.equal(states[1], clean_states[1])
