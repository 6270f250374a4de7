"""The same decode steps as runs of any lengths, for a runner on any back end."""

from array import array

from phalanx.protos import shard_pb2 as pb
from tests.shard.stand_ins import greedy_step, packed, penalties_of

PROMPTS = [list(range(3, 17)), [9], list(range(40, 70))]
BLOCKS, STATES = 12, 6
RUNS = [3, 1, 16, 2, 5]
"""They cross the ends of blocks, a sliding window, and the length at which a RoPE changes."""
SINGLE = [1] * sum(RUNS)

_TABLES = [range(4 * sequence, 4 * sequence + 4) for sequence in range(3)]
_BIAS = pb.Biases(samples=packed(1), token_ids=packed(5, 6), values=packed(3, 2, kind="f"))


def prefill(runner, **fields):
    lengths = list(map(len, PROMPTS))
    step = greedy_step(PROMPTS, lengths, _TABLES, groups=runner.cache.plan.groups, **fields)
    step.state_sources = packed(-1, -1, -1)
    step.state_stores = b"".join(packed(sum(lengths[: sequence + 1]) - 1, sequence) for sequence in range(3))
    return step


def decode(runner, done, steps, previous=1, **fields):
    """The request that follows `done` decode steps, of which the last `previous` were one request."""
    lengths = [len(prompt) + done + 1 for prompt in PROMPTS]
    references = [[-1 - (3 * (previous - 1) + sequence)] for sequence in range(3)]
    last_lengths = [length + steps - 1 for length in lengths]
    step = greedy_step(references, last_lengths, _TABLES, groups=runner.cache.plan.groups, **fields)
    step.context_lens = packed(*lengths)
    # Each sequence takes turns between two states.
    step.state_sources = packed(*(done % 2 * 3 + sequence for sequence in range(3)))
    step.state_stores = b"".join(packed(row, (done + row // 3 + 1) % 2 * 3 + row % 3) for row in range(3 * steps))
    if steps > 1:
        step.run.steps = steps
    return step


def generate(runner, runs, is_plain=False, **fields):
    """All tokens, all log-probabilities, and the slots that were written. Each request is sent as if ahead."""
    settings = {"temperatures": packed(0, 0.9, 0.3, kind="f"), "top_ps": packed(1, 0.9, 1, kind="f"), **fields}
    settings |= {"logprobs": packed(-1, -1, -1)} if is_plain else {"logprobs": packed(2, -1, 0), "biases": [_BIAS]}
    first = prefill(runner, **settings)
    if not is_plain:
        first.penalties.CopyFrom(penalties_of((0, 0, 2, [3, 4]), (2, 0, 0, [])))
    tokens, logprobs, slots = list(runner.launch(first).wait().token_ids), [], []
    done, previous, tallied = 0, 1, 0
    for steps in runs:
        step = decode(runner, done, steps, previous, **settings)
        if not is_plain:
            known, entries = done + 1 - previous, []
            for place, sequence in enumerate((0, 2), 1):
                ids = tokens[sequence::3][tallied:known] + [-1 - (3 * index + sequence) for index in range(previous)]
                entries.append((sequence, place, 0, array("i", ids)))
            step.penalties.CopyFrom(penalties_of(*entries))
            tallied = known
        response = (launched := runner.launch(step)).wait()
        tokens += response.token_ids
        logprobs += response.logprobs
        slots += launched.slots
        done, previous = done + steps, steps
    return tokens, logprobs, sorted(slots)
