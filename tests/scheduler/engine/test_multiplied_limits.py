"""Calls at and near every stated limit, in combination, through validation, the engine and a shard's own reading."""

import json
import random
import tracemalloc
from array import array
from collections import Counter
from dataclasses import replace

import pytest
import torch

from phalanx.formats.sampling_options import MAX_N
from phalanx.protos import BLOCK_SIZE, MAX_LOGPROBS, MAX_MESSAGE_BYTES, inference_pb2
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.api.grpc.messages import read_sampling
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine import budget
from phalanx.scheduler.engine.engine import Engine, Token
from phalanx.scheduler.request import Limits, new_requests
from phalanx.scheduler.sampling import Sampling
from phalanx.scheduler.telemetry.crash_report import describe_steps
from phalanx.shard.device.staging import Staging
from phalanx.shard.runner.inputs import InputBuffer

MESSAGE_BYTES = MAX_MESSAGE_BYTES
VOCABULARY, CONTEXT, QUEUE = 65_536, 32_768, 1024
LIMITS = Limits(CONTEXT, VOCABULARY, frozenset({0}))
CPU = torch.device("cpu")
LARGEST_SCORE = pb.Logprobs(
    logprob=-1, rank=VOCABULARY, top_token_ids=[VOCABULARY - 1] * MAX_LOGPROBS, top_logprobs=[-1] * MAX_LOGPROBS
)


def draw_call(rng):
    """The settings as they are sent, and the prompts."""

    def near(limit, otherwise=0):
        return rng.choice((limit, limit - 1, otherwise))

    n = near(MAX_N, 1)
    count = rng.choice((1, 1, 2, QUEUE // n))
    length = near(CONTEXT - 1, 20) if count <= 2 else 20
    message = inference_pb2.SamplingParams(
        n=n,
        max_tokens=4,
        min_tokens=rng.choice((0, 4)),
        stop=[f"{index:01024}" for index in range(near(64))],
        stop_token_ids=range(2, 2 + near(VOCABULARY - 2)),
        logit_bias=dict.fromkeys(range(near(1024)), 1),
        repetition_penalty=rng.choice((1, 1.05)),
        logprobs=rng.choice((None, MAX_LOGPROBS)),
        prompt_logprobs=MAX_LOGPROBS if count * n * length <= 1 << 20 and rng.random() < 0.3 else None,
        regex=rng.choice((None, None, "a" * (1 << 20))),
    )
    return message, [range(first := rng.randrange(1, VOCABULARY - length), first + length) for _ in range(count)]


class Trial:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.largest_step = 0
        self.engine = Engine(Config.of("fake", enable_prefix_caching=rng.random() < 0.8))
        self.engine.refusal = ""
        tokens, seqs, blocks = rng.choice((4096, 1 << 20)), rng.choice((256, 1024)), 1 << 16
        self.engine.clear_cache(blocks, mirror_pages=blocks, block_bytes=1024)
        self.engine.open_epoch(pb.Epoch(run_id="run", number=1), tokens, seqs)
        wanted = pb.Slice(max_num_seqs=seqs, max_num_batched_tokens=tokens, max_model_len=CONTEXT)
        wanted.vocab_size = VOCABULARY
        self._shard, self._staging = InputBuffer(wanted, blocks, CPU), Staging(CPU)
        self._previous = torch.zeros(0, dtype=torch.int32)

    def submit(self, message, prompts):
        """Returns the bytes that were sent, and the completions."""
        firsts = new_requests("", prompts, sampling := Sampling(**read_sampling(message)), LIMITS, self.rng)
        for first in firsts:
            for index in range(sampling.n):
                self.engine.submit(replace(first, seed=first.seed + index), 0)
        return message.ByteSize() + 3 * sum(map(len, prompts)), len(prompts) * sampling.n

    def step(self):
        engine = self.engine
        if not (step := engine.next_step()):
            return
        for sequence in engine.in_flight[0].batch.sampled:
            sequence.mask = bytes(sequence.request.shared.mask_bytes)
        assert len(json.dumps(describe_steps(engine.in_flight, True), default=list)) < 4 << 20, "a report is too large"
        self._shard.fill(step, self._previous, self._staging)
        asked = array("i", step.logprobs)
        result = pb.StepResponse(epoch=step.epoch, step=step.step, token_ids=[1] * len(asked), mirrored_step=step.step)
        result.logprobs.extend(LARGEST_SCORE for wanted in asked if wanted >= 0)
        result.scores.extend([LARGEST_SCORE] * (len(step.scored_rows) // 4))
        sizes = [message.ByteSize() for message in (step, engine.next_masks(), result) if message]
        self.largest_step = max(self.largest_step, *sizes)
        assert max(sizes) <= budget.MAX_VARIABLE_BYTES + 300 * budget.MAX_STEP_TOKENS < MESSAGE_BYTES, "over the budget"
        engine.on_result(0, result)
        assert all(isinstance(output, Token) for _, output in engine.outputs)
        engine.outputs.clear()


def test_no_combination_of_limits_outgrows_a_step_or_the_bytes_that_were_sent():
    seen = Counter()
    for seed in range(8):
        trial = Trial(seed)
        for _ in range(3):
            call = draw_call(trial.rng)
            tracemalloc.start()
            sent, completions = trial.submit(*call)
            held, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            # A token id takes 3 bytes to send, and is held as a stop, as an end and as a bias. A dict is larger.
            assert held < 8 * sent + 2500 * completions + 100_000, f"seed {seed}: {held:,} bytes for {sent:,}"
            seen["large calls of many"] += sent > 100_000 and completions > 100
        for _ in range(12):
            trial.step()
        seen["tokens"] += trial.engine.generated_tokens
    assert seen["large calls of many"] >= 6 and seen["tokens"] >= 1000, seen


def many_large_calls():
    """Each has a list of its own, so nothing can be shared."""
    trial = Trial(0)
    for _ in range(50):
        trial.submit(
            inference_pb2.SamplingParams(min_tokens=3, max_tokens=3, stop_token_ids=range(2, VOCABULARY)), [[1]]
        )
    return trial


def test_what_does_not_fit_waits_and_holds_up_no_ordinary_request():
    trial = many_large_calls()
    trial.submit(inference_pb2.SamplingParams(max_tokens=3), [[1] * BLOCK_SIZE])
    ordinary = trial.engine.sequences[-1]
    trial.step()
    assert len(ordinary.output) == 1
    assert trial.engine.generated_tokens < 50 and trial.largest_step > budget.MAX_VARIABLE_BYTES // 2
    for _ in range(12):
        trial.step()
    assert (trial.engine.sequences, trial.engine.generated_tokens) == ([], 51 * 3)


def test_the_trials_notice_a_step_with_no_budget(monkeypatch):
    monkeypatch.setattr(budget.StepBudget, "cost", lambda *_, **__: 0)
    with pytest.raises(AssertionError, match="over the budget"):
        many_large_calls().step()
