"""Pooled vectors follow transformers' hidden states, and no chunk, neighbour or shard count changes a bit of them."""

import random
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from phalanx.errors import ConfigError
from phalanx.formats.sentence_model import MODES, DenseModule, Pooling
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from phalanx.shard.runner.pooled_steps import share_of
from phalanx.shard.runner.warmup import largest_step
from tests.models import save_tiny
from tests.shard.models.ranks import Ranks
from tests.shard.stand_ins import GraphSafeOps, greedy_step, new_runner, packed, stand_in_for_graphs

WIDTH = 96
TEXTS = [random.Random(length).choices(range(257), k=length) for length in (19, 1, 7)]
SKIPPED = [3, 0, 0]
"""How many tokens of each text are an instruction."""
DENSE = DenseModule("2_Dense", 6 * WIDTH, 21, has_residual=True), DenseModule("3_Dense", 21, 21, False, "gelu", True)
POOLINGS = {
    "every mode": Pooling("embed", 6 * WIDTH, MODES),
    "dense": Pooling("embed", 21, MODES, dense=DENSE),
    "last": Pooling("embed", WIDTH, ("lasttoken",)),
    "classifier": Pooling("score", 3, ("lasttoken",), head="classifier"),
    "tokens": Pooling("score", 1, ("lasttoken",), head="tokens", true_token_id=250, false_token_id=5),
}
CANARY = pb.StepRequest(runs_canary=True)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """The folder, and what each pooling should give for the texts."""
    model = save_tiny(folder := tmp_path_factory.mktemp("pooled"), "llama", num_hidden_layers=2).float()
    shapes = {"2_Dense/linear.weight": (21, 6 * WIDTH), "2_Dense/linear.bias": (21,), "3_Dense/linear.weight": (21, 21)}
    shapes |= {"2_Dense/residual.weight": (21, 6 * WIDTH), "score.weight": (3, WIDTH)}
    added = {name: torch.randn(shape) / 30 for name, shape in shapes.items()}
    save_file(load_file(folder / "model.safetensors") | added, folder / "model.safetensors")
    matrix, bias, second, residual, score = added.values()

    @torch.no_grad()
    def expected(text, skipped):
        rows = model.model(torch.tensor([text])).last_hidden_state[0, skipped:]
        weights, logits = torch.arange(skipped + 1.0, len(text) + 1), model.lm_head(rows[-1])
        sums = rows.mean(0), rows.sum(0) / len(rows) ** 0.5, weights @ rows / weights.sum()
        joined = torch.cat([rows[0], rows.amax(0), *sums, rows[-1]])
        dense = (matrix @ joined + bias).tanh() + residual @ joined
        dense = torch.nn.functional.gelu(second @ dense) + dense
        return joined, dense, rows[-1], score @ rows[-1], logits[250:251] - logits[5]

    return folder, dict(zip(POOLINGS, zip(*map(expected, TEXTS, SKIPPED), strict=True), strict=True))


def joined(folder, pooling, ops=None, group=None, **fields):
    runner = new_runner(folder, ops or CpuOps(torch.float32, 1), pooling_json=pooling.to_json(), **fields)
    runner.join(group or Group(), 0 if pooling.is_encoder else 6)
    return runner


def on(runner):
    return lambda step: runner.launch(step).wait()


def pool(run, chunk, texts=(0, 1, 2)):
    """Gives each of those texts that many tokens a step."""
    results = dict.fromkeys(texts, b"")
    for start in range(0, max(len(TEXTS[text]) for text in texts), chunk):
        batch = [text for text in texts if start < len(TEXTS[text])]
        tokens = [TEXTS[text][start : start + chunk] for text in batch]
        ends = [start + len(each) for each in tokens]
        step = greedy_step(tokens, ends, [[2 * text, 2 * text + 1] for text in batch], sampled=[])
        for index, (text, end) in enumerate(zip(batch, ends, strict=True)):
            finishes = end == len(TEXTS[text])
            step.pooling.add(sequence=index, first_position=SKIPPED[text], sums=results[text], finishes=finishes)
        results.update(zip(batch, run(step).pooled, strict=True))
    return list(results.values())


def assert_close(results, expected):
    found = torch.tensor(np.array([np.frombuffer(result, np.float32) for result in results]))
    torch.testing.assert_close(found, torch.stack(list(expected)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", POOLINGS)
def test_a_decoder_pools_as_defined_with_the_same_bits_in_any_chunks_and_batch(decoder, name):
    folder, expected = decoder
    runner = joined(folder, POOLINGS[name])
    runner.run_trial(largest_step(runner.slice))
    assert_close(whole := pool(on(runner), 19), expected[name])
    assert pool(on(runner), 2) == pool(on(runner), 5, (2, 1, 0))[::-1] == whole
    assert [pool(on(runner), 19, [text])[0] for text in range(3)] == whole


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "tokens"])
def test_three_ranks_pool_to_the_bits_of_one(decoder, name):
    with Ranks(decoder[0], 3, pooling_json=POOLINGS[name].to_json()) as ranks:

        def run(step):
            first, *others = ranks._on_each(lambda runner, _: runner.launch(step).wait())
            assert not any(other.pooled for other in others)
            return first

        assert pool(run, 8) == pool(on(joined(decoder[0], POOLINGS[name])), 19)


@pytest.mark.parametrize("name", ["every mode", "classifier"])
def test_the_padding_of_a_graph_is_not_pooled(decoder, monkeypatch, name):
    history = stand_in_for_graphs(monkeypatch)
    runner = joined(decoder[0], POOLINGS[name], GraphSafeOps(torch.device("cpu"), torch.float32))
    assert_close(pool(on(runner), 3), decoder[1][name])
    assert history.count("replay") > 3


def test_a_vector_outlives_the_next_step_of_its_shape(decoder):
    runner = joined(decoder[0], POOLINGS["last"])
    steps = [greedy_step([[token]], [1], [[0]], sampled=[], pooling=[{"finishes": True}]) for token in (1, 2)]
    first, second = (runner.launch(step) for step in steps)
    assert first.wait().pooled == on(runner)(steps[0]).pooled != second.wait().pooled


def test_a_text_that_is_all_instruction_pools_to_zeros(decoder):
    step = greedy_step([[1, 2]], [2], [[0]], sampled=[], pooling=[{"first_position": 2, "finishes": True}])
    assert on(joined(decoder[0], POOLINGS["every mode"]))(step).pooled == [bytes(4 * 6 * WIDTH)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pooling": [{"sequence": 1}]}, "out of range"),
        ({"pooling": [{}, {}]}, "out of range"),
        ({"pooling": [{"sums": b"short"}]}, "wrong size"),
        ({"sampled": [0]}, "no samples"),
    ],
)
def test_a_malformed_step_is_refused(decoder, fields, message):
    with pytest.raises(ValueError, match=message):
        joined(decoder[0], POOLINGS["dense"]).launch(greedy_step([[1]], [1], [[0]], **{"sampled": []} | fields))


def test_a_score_from_logits_needs_the_output_matrix(decoder, tmp_path):
    tensors = load_file(decoder[0] / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(decoder[0] / "config.json", tmp_path)
    assert_close(pool(on(joined(tmp_path, POOLINGS["last"])), 19), decoder[1]["last"])
    with pytest.raises(ConfigError, match=r"lacks lm_head\.weight"):
        joined(tmp_path, POOLINGS["tokens"])


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"vocab_size": 257, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(**sizes, num_hidden_layers=1, initializer_range=0.15)).eval()
    model.save_pretrained(folder := tmp_path_factory.mktemp("encoder"))
    return folder, model


@pytest.mark.parametrize("head", ["classifier", ""])
def test_the_ranks_of_an_encoder_share_a_step_and_give_the_bits_of_one(encoder, head):
    (folder, model), seconds = encoder, [9, 0, 2]
    pooling = Pooling("score", 2, ("cls",), True, head=head) if head else Pooling("embed", 64, ("mean",), True)
    step = pb.StepRequest(token_ids=b"".join(packed(*text) for text in TEXTS), query_lens=packed(*map(len, TEXTS)))
    expected = []
    for index, (text, second) in enumerate(zip(TEXTS, seconds, strict=True)):
        step.pooling.add(sequence=index, finishes=True, second_segment_start=second)
        types = torch.arange(len(text))[None] >= (second or len(text))
        with torch.no_grad():
            output = model(torch.tensor([text]), token_type_ids=types.long(), output_hidden_states=True)
        expected.append(output.logits[0] if head else output.hidden_states[-1][0].mean(0))
    assert_close(alone := on(joined(folder, pooling))(step).pooled, expected)
    shares = [on(joined(folder, pooling, group=Group(rank, 3), rank=rank, size=3))(step).pooled for rank in range(3)]
    assert [b"".join(parts) for parts in zip(*shares, strict=True)] == alone
    assert max(sum(map(bool, share)) for share in shares) < len(TEXTS)


def test_shares_cover_a_step_once_and_differ_by_at_most_a_sequence():
    draw = random.Random(0)
    for _ in range(200):
        lengths, size = [draw.randint(1, 50) for _ in range(draw.randint(1, 30))], draw.randint(1, 5)
        shares = [share_of(lengths, rank, size) for rank in range(size)]
        assert (shares[0].start, shares[-1].stop) == (0, len(lengths))
        assert all(left.stop == right.start for left, right in pairwise(shares))
        assert all(sum(lengths[index] for index in share) <= sum(lengths) / size + max(lengths) for share in shares)


@pytest.mark.parametrize("is_encoder", [False, True])
def test_the_canary_covers_the_classifier(decoder, encoder, is_encoder):
    pooling = Pooling("score", 2, ("cls",), True, head="classifier") if is_encoder else POOLINGS["classifier"]
    runner = joined((encoder if is_encoder else decoder)[0], pooling)
    digest = on(runner)(CANARY).canary_digest
    assert digest and on(runner)(CANARY).canary_digest == digest
    runner.newest.pooler.projections[-1].matrix[0, 0] += 0.01
    assert on(runner)(CANARY).canary_digest != digest
