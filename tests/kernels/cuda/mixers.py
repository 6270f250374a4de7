"""Random inputs for the four ops that keep a state, in one form, so that one test serves them all."""

import dataclasses
import itertools

import torch

from phalanx.kernels.recurrent import Convolution, DeltaRule, SelectiveScan, StateHeads, StateLayout
from tests.kernels.cuda.compare import copy_to

SCANS = ("delta_rule", "selective_scan")
CONVOLUTIONS = ("convolve", "gated_convolve")


def state_layout(lengths, sources, stores, tokens):
    """`stores` maps rows to states."""
    starts, by_row = itertools.accumulate(lengths, initial=0), (stores.get(row, -1) for row in range(tokens))
    return StateLayout(*(torch.tensor(list(part), dtype=torch.int32) for part in (starts, sources, by_row)))


@dataclasses.dataclass
class OpInputs:
    """Tensors are on the host. `rows` has the op's activations, and `states` is the pool."""

    op: str
    rows: list
    parameters: object
    states: torch.Tensor

    def take(self, rows):
        return dataclasses.replace(self, rows=[part[rows] for part in self.rows])

    def arguments(self, device, layout, offset=0):
        return [copy_to(device, part, offset) for part in (*self.rows, self.parameters, self.states, layout)]

    def run(self, ops, lengths, sources, stores, offset=0):
        """Returns the sequences' rows of the result, and the pool afterwards. This object's pool does not change."""
        arguments = self.arguments(ops.device, state_layout(lengths, sources, stores, len(self.rows[0])), offset)
        return getattr(ops, self.op)(*arguments)[: sum(lengths)].cpu(), arguments[-2].cpu()


def convolution_inputs(op, dtype, tokens, states, taps, channels, unread=8, has_bias=True):
    x = torch.randn(tokens, 3 * channels if op == "gated_convolve" else channels + unread).to(dtype)
    convolution = Convolution(torch.randn(taps, channels) / taps, torch.randn(channels) if has_bias else None)
    return OpInputs(op, [x], convolution, torch.randn(states, taps - 1, channels))


def scan_inputs(op, dtype, tokens, states, heads):
    count, size = heads.count, heads.value_size
    convolved = torch.randn(tokens, heads.channels)
    projected = torch.randn(tokens, heads.channels + count * size + count * (2 if op == "delta_rule" else 1))
    projected[:, : heads.channels] = torch.nan
    rates, step_biases = torch.rand(count), torch.randn(count)
    if op == "delta_rule":
        parameters = DeltaRule(heads, rates, step_biases, torch.randn(size), 1e-3)
    else:
        # Small queries keep results near one. Steps reach both limits.
        convolved[:, : len(heads.groups) * heads.key_size] /= heads.key_size
        parameters = SelectiveScan(heads, rates, step_biases, torch.randn(count), (0.3, 1.2))
    pool = torch.randn(states, count, heads.key_size, size)
    return OpInputs(op, [convolved.to(dtype), projected.to(dtype)], parameters, pool)


def small_inputs(op, dtype, tokens, states):
    if op in SCANS:
        return scan_inputs(op, dtype, tokens, states, StateHeads(2, 0, 2, 12, 8))
    return convolution_inputs(op, dtype, tokens, states, 4, 16)
