"""A model with NaN in an embedding row, and what a runner must make of it on any back end."""

import math

import torch
from safetensors.torch import load_file, save_file

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from tests.shard.stand_ins import greedy_step, new_runner, packed

BAD = 0
"""Also the token of padding and of a join's trial steps."""


def damage(folder, token=BAD, name="model.embed_tokens.weight", value=torch.nan):
    path = folder / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[name][token, 1] = value
    save_file(tensors, path, {"format": "pt"})


def check_only_the_bad_sequence_is_spoiled(folder, ops, tolerance=0, **limits):
    """Beside the bad sequence, and later in the blocks that it filled with NaN, a sound one gives what it did alone."""
    runner = new_runner(folder, ops, **limits)
    runner.join(Group(), 4 * (groups := runner.decoder.cache_plan.groups))
    sound, bad = [5, 6, 7], [8] * 5 + [BAD] + [9] * 12

    def run(*arguments, **fields):
        return runner.launch(greedy_step(*arguments, groups=groups, **fields)).wait()

    def assert_same(found, expected):
        assert found.token_ids[-1] == expected.token_ids[-1] >= 0
        assert abs(found.logprobs[-1].logprob - expected.logprobs[-1].logprob) <= tolerance

    prefill, decode = run([sound], [3], [[0]]), run([[-1]], [4], [[0]])
    score = {"scored_rows": packed(16), "scored_token_ids": packed(9), "scored_logprobs": packed(1)}
    bias = pb.Biases(samples=packed(0, 1), token_ids=packed(1), values=packed(-math.inf, kind="f"))
    together = run([bad, sound], [18, 3], [[1, 2], [3]], biases=[bias], **score)
    assert together.token_ids[0] == -1 and math.isnan(together.scores[0].logprob)
    assert_same(together, prefill)
    # The step that was sent ahead, which refers to the token that the bad sequence never got.
    ahead = run([[-1], [-2]], [19, 4], [[1, 2], [3]])
    assert ahead.token_ids[0] == -1
    assert_same(ahead, decode)
    assert_same(run([sound], [3], [[2]]), prefill)
    assert_same(run([[-1]], [4], [[2]]), decode)
    runner.leave()
