import random
from collections import Counter

import pytest
import torch

from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard import models
from phalanx.shard.device import devices
from phalanx.shard.device.staging import Staging
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.runner.inputs import InputBuffer
from phalanx.shard.runner.sampling.penalties import Penalties
from phalanx.shard.runner.sampling.sampler import Sampler
from phalanx.shard.weights.checkpoint import Checkpoint
from tests.shard.stand_ins import greedy_step, packed, penalties_of

CPU = torch.device("cpu")


def test_ranks_read_only_their_own_slices(tiny):
    class Counting(Checkpoint):
        values = 0

        def read(self, *arguments, **options):
            part = super().read(*arguments, **options)
            self.values += part.numel() if part.dim() == 2 else 0
            return part

    def values_read(rank, size):
        checkpoint = Counting([tiny / "model.safetensors"], lambda done, total: None)
        model = models.describe((tiny / "config.json").read_text())
        Decoder(model, checkpoint, ReferenceOps(CPU, torch.float32), rank, size, 64)
        return checkpoint.values

    thirds, whole = [values_read(rank, 3) for rank in range(3)], values_read(0, 1)
    assert sum(thirds) == whole
    assert max(thirds) < 0.4 * whole


@pytest.mark.parametrize(
    "wrong",
    [
        {"token_ids": packed(1, 100)},
        {"token_ids": packed(1)},
        {"token_ids": packed(1, -3)},
        {"sampled": packed(1)},
        {"kept_tables": packed(1)},
        {"block_tables": packed(0, 1, 2)},
        {"rope_lens": packed(0, 0)},
        {"sampled": packed(-1)},
        {"block_tables": packed(0, 4)},
        {"block_tables": packed(-1, 0)},
        {"block_tables": packed(0)},
        {"context_lens": packed(33), "block_tables": packed(0, 1, 2)},
        {"context_lens": packed(1), "block_tables": packed(0)},
    ],
)
def test_no_bad_index_reaches_a_kernel(wrong):
    buffer = InputBuffer(pb.Slice(max_num_seqs=2, max_num_batched_tokens=8, max_model_len=32, vocab_size=100), 4, CPU)
    good = {
        "step": 1,
        "token_ids": packed(1, -2),
        "query_lens": packed(2),
        "context_lens": packed(17),
        "block_tables": packed(3, 1),
    }
    previous, staging = torch.tensor([8, 9], dtype=torch.int32), Staging(CPU)
    inputs = buffer.fill(pb.StepRequest(**good), previous, staging)
    assert (inputs.token_ids.tolist(), inputs.layouts[0].slots.tolist()) == ([1, 9], [63, 16])
    with pytest.raises(ValueError, match="out of range"):
        buffer.fill(pb.StepRequest(**good | wrong), previous, staging)


def test_presence_and_frequency_count_the_output_alone():
    class Spy(ReferenceOps):
        def sample(self, logits, sampling):
            return logits

    # The prompt is [0], and the output is [1, 2, 2], the last from the step before.
    penalties = penalties_of((1, 0, 1, [0, 1, 2, -1]))
    logits = torch.tensor([[4.0, -4.0, 4.0, 4.0]] * 2)
    step = greedy_step([[0]] * 2, [1, 1], [[0], [1]], penalties=penalties)
    sampler = Sampler(Spy(CPU, torch.float32), 2)
    penalised = sampler.sample(logits, step, pb.Masks(), torch.tensor([2]).int(), Staging(CPU))
    assert penalised.tolist() == [[4, -4, 4, 4], [2, -8.75, 1, 4]]
    assert logits.tolist() == [[4, -4, 4, 4]] * 2


@pytest.mark.parametrize("entries_at_once", [9, 1000])
def test_penalties_from_kept_tallies_are_those_of_the_whole_history(monkeypatch, entries_at_once):
    monkeypatch.setattr("phalanx.shard.runner.sampling.penalties._ENTRIES_AT_ONCE", entries_at_once)
    rng, penalties, places = random.Random(0), Penalties(), {}
    prompts = [rng.choices(range(12), k=4) for _ in range(4)]
    outputs, told = [[] for _ in prompts], [0] * len(prompts)
    for _ in range(40):
        batch, entries, previous = rng.sample(range(4), rng.randint(1, 4)), [], []
        for row, s in enumerate(batch):
            new = outputs[s][told[s] :] if s in places else prompts[s] + outputs[s]
            told[s] = len(outputs[s])
            outputs[s].append(rng.randrange(12))
            previous.append(outputs[s][-1])
            entries.append((row, places.get(s, 0), 0 if s in places else 4, [*new, -1 - row]))
        logits = torch.full((len(batch), 12), 4.0)
        penalties.apply(logits, penalties_of(*entries), torch.tensor(previous).int(), Staging(CPU))
        for s, row in zip(batch, logits.tolist(), strict=True):
            counts = Counter(outputs[s])
            assert row == [1.5 - counts[t] / 4 if t in counts else 2 if t in prompts[s] else 4 for t in range(12)]
        places = {s: row + 1 for row, s in enumerate(batch)}


@pytest.mark.parametrize(
    ("error", "sticky"),
    [
        (RuntimeError("CUDA error: device-side assert triggered"), True),
        (RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered"), True),
        (torch.OutOfMemoryError("CUDA out of memory"), False),
        (RuntimeError("CUDA error: out of memory"), False),
        (ValueError("a bug"), False),
    ],
)
def test_only_errors_that_poison_the_context_are_sticky(error, sticky):
    assert devices.is_sticky(error) == sticky


def test_kept_settings_and_views_follow_each_step():
    class Spy(ReferenceOps):
        def sample(self, logits, sampling):
            return sampling.top_ks.tolist(), sampling.positions.tolist()

    sampler, staging, previous = Sampler(Spy(CPU, torch.float32), 2), Staging(CPU), torch.zeros(0).int()
    buffer = InputBuffer(pb.Slice(max_num_seqs=2, max_num_batched_tokens=8, max_model_len=32, vocab_size=100), 4, CPU)
    for top_ks, lengths in [([3, 4], [5, 6]), ([3, 4], [6, 7]), ([3, 5], [7, 8]), ([3], [8]), ([3, 5], [9, 2])]:
        step = greedy_step([[1]] * len(lengths), lengths, [[0], [1]][: len(lengths)], top_ks=packed(*top_ks))
        staging.reset()
        assert buffer.fill(step, previous, staging).layouts[0].context_lens.tolist() == lengths
        assert sampler.sample(torch.zeros(len(lengths), 4), step, pb.Masks(), previous, staging) == (top_ks, lengths)


@pytest.mark.parametrize("length", [3, 2000])
def test_samples_share_a_list_of_biases(length):
    class Spy(ReferenceOps):
        def sample(self, logits, sampling):
            return logits

    shared = pb.Biases(samples=packed(0, 2), token_ids=packed(*range(length)), values=packed(*[-1] * length, kind="f"))
    own = pb.Biases(samples=packed(1), token_ids=packed(2500), values=packed(4, kind="f"))
    step = greedy_step([[0]] * 4, [1] * 4, [[0]] * 4, biases=[shared, own])
    actual = Sampler(Spy(CPU, torch.float32), 4).sample(torch.zeros(4, 3000), step, pb.Masks(), None, Staging(CPU))
    expected = torch.zeros(4, 3000)
    expected[[0, 2], :length], expected[1, 2500] = -1, 4
    assert torch.equal(actual, expected)
