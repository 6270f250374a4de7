"""Qwen3-VL and Qwen3.5 with pictures: transformers' tokens, and the same bits through chunks, shards and faults."""

import asyncio
import os
import signal
from unittest import mock

import pytest
import torch
import transformers

from phalanx.bench.faults.streams import Streams
from phalanx.errors import InvalidRequestError
from phalanx.formats.chat_content import ImagePart
from phalanx.kernels.reference import ReferenceOps
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.image import rope_axes
from phalanx.scheduler.images.loader import ImageLoader
from phalanx.scheduler.images.placing import place_images
from phalanx.scheduler.loading import load_model
from phalanx.scheduler.request import Limits
from phalanx.shard.runner.warmup import StandInGroup, largest_step
from tests.shard.models.ranks import MAX_LEN, Ranks
from tests.shard.stand_ins import new_runner
from tests.vision.expected import transformers_inputs, transformers_steps
from tests.vision.models import QWEN3_FAMILIES
from tests.vision.pictures import asking, noise, saved

PARTS = ["Is", noise(160, 100), "like", noise(57, 200, 1), noise(1, 1, 2), "?"]
"""Its pictures are 3 by 5, 6 by 2 and 1 by 1 tokens."""
VOCAB_SIZE, TOKENS = 261, 6
FAMILIES = [pytest.param(name, marks=[pytest.mark.slow] * name.endswith("moe")) for name in QWEN3_FAMILIES]


class ImageRanks(Ranks):
    def __init__(self, folder, size, settings, step_tokens=27):
        super().__init__(folder, size, step_tokens=step_tokens, image_settings=settings, vocab_size=VOCAB_SIZE)

    def _open_epoch(self):
        # A real rank drops its rows when it leaves a group.
        for runner in self._runners:
            runner.images.clear()
        super()._open_epoch()


@pytest.fixture(scope="module")
def loaded(qwen3):
    """The settings of the image processor, and `PARTS` as a prompt. The four families share both."""
    model, tokenizer = load_model(flags := ModelConfig(str(qwen3("qwen3_vl"))))

    async def load():
        loader = ImageLoader(flags, model, tokenizer)
        files = [ImagePart(saved(part), "") for part in PARTS if not isinstance(part, str)]
        try:
            return [(await loader.load([file], Limits(MAX_LEN, VOCAB_SIZE, frozenset()), ""))[0] for file in files]
        finally:
            await loader.close()

    text = "".join(part if isinstance(part, str) else tokenizer.image_side.markup for part in PARTS)
    return model.image_settings, place_images(
        tokenizer.encode(f"user: {text}assistant:"), asyncio.run(load()), tokenizer
    )


def test_positions_are_transformers(qwen3, loaded):
    (_, prompt), folder = loaded, qwen3("qwen3_5")
    inputs = transformers_inputs(folder, "qwen3_5", PARTS)
    expected, shift = transformers.AutoModel.from_pretrained(folder).get_rope_index(**inputs)
    end = prompt.images[-1].stop
    assert list(map(list, rope_axes(prompt.images, 0, end))) == expected[:, 0, :end].T.tolist()
    assert sum(placed.image.saved_positions for placed in prompt.images) == -shift.item() == 16


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_transformers_and_keep_their_bits(qwen3, loaded, family):
    (settings, prompt), folder, runs = loaded, qwen3(family), []
    prompt_ids, token_ids, logprobs = transformers_steps(folder, PARTS, TOKENS)
    assert list(prompt.token_ids) == prompt_ids
    # Steps of 7 and 13 tokens cut both of the larger pictures.
    for size, step_tokens, fail_at in ((1, MAX_LEN, ()), (2, 13, ()), (3, 7, (5, 12)), (5, 13, (4,))):
        with ImageRanks(folder, size, settings, step_tokens) as ranks:
            for faults, is_hit in ((fail_at, False), ((), True)):
                ((sequence, scores),) = ranks.generate([prompt], TOKENS, faults, temperature=0)
                assert (sequence.output.tolist(), bool(sequence.cached_tokens)) == (token_ids, is_hit)
                runs.append(scores)
    assert all(run == runs[0] for run in runs)
    for ours, theirs in zip(runs[0], logprobs, strict=True):
        assert list(ours.top_logprobs) == pytest.approx(theirs[list(ours.top_token_ids)].tolist(), abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_text_has_the_same_bits_without_the_tower_and_beside_a_picture(qwen3, loaded, family):
    (settings, prompt), text = loaded, list(range(40, 60))
    with Ranks(qwen3(family), 1, vocab_size=VOCAB_SIZE) as ranks:
        ((_, alone),) = ranks.generate([text], 12)
    with ImageRanks(qwen3(family), 2, settings) as ranks:
        assert ranks.generate([text, prompt], 12)[0][1] == alone


def test_the_memory_profile_holds_wide_rows_and_runs_a_step_of_them(qwen3, loaded):
    ops = ReferenceOps(torch.device("cpu"), torch.float32)
    runner = new_runner(qwen3("qwen3_vl"), ops, image_settings=loaded[0])
    runner.join(StandInGroup(0, 1, deterministic=False), num_blocks=1)
    runner.images.fill_for_profile()
    runner.images.illustrate_for_profile(step := largest_step(runner.slice))
    with mock.patch.object(runner.decoder, "forward_from", wraps=runner.decoder.forward_from) as forward:
        runner.run_trial(step)
    assert forward.call_args.args[0].shape == (32, 4 * 96)
    assert [rows.shape for rows in runner.images._pieces.values()] == [(32_768, 4 * 96), (64, 4 * 96)]


@pytest.mark.large
def test_a_qwen3_5_server_keeps_its_bits_on_a_prefix_hit_and_through_a_kill(deployment, shards, qwen3):
    folder, pictures = qwen3("qwen3_5"), ["Compare", noise(640, 480), "with", noise(57, 400, 1)]
    first, second, other = (
        [*pictures, "Which is larger?"],
        [*pictures, "Which is redder?"],
        [noise(640, 480, 2), "And?"],
    )
    options = {"max_tokens": 300, "seed": 1, "ignore_eos": True, "logprobs": 0}
    calls = [(asking(*parts), options) for parts in (first, second, other)]
    with shards.serving(folder, 1, "--dtype", "float32", "--no-enable-prefix-caching") as server:
        with Streams(server, calls) as streams:
            undisturbed = [stream.content for stream in streams.finish()]
        with server.client() as client:
            prompt, token_ids, _ = transformers_steps(folder, first, TOKENS)
            assert client.tokenize(asking(*first)) == prompt
            assert client.generate(asking(*first), max_tokens=TOKENS, temperature=0).token_ids == token_ids
            spelled = client.tokenize(asking(noise(1, 1), "<|vision_start|><|image_pad|><|video_pad|><|vision_end|>"))
            assert [token for token in spelled if token > 255] == [257, 259, 258]
            with pytest.raises(InvalidRequestError, match="'video_url'; only text and images are supported"):
                client.generate([{"role": "user", "content": [{"type": "video_url", "video_url": {"url": "data:"}}]}])

    server = deployment.serve(folder, "-tp", 2, "--dtype", "float32", "--max-num-batched-tokens", 50)
    server.wait_serving()
    with server.client() as client:
        replies = [client.generate(chat, **options) for chat, _ in (calls[0], calls[0], calls[1])]
    assert [reply.token_ids for reply in replies] == [undisturbed[index][0] for index in (0, 0, 1)]
    assert replies[0].usage.cached_tokens == 0 and replies[1].usage.cached_tokens >= len(prompt) - 32
    with Streams(server, calls, repeat=True) as streams:
        streams.wait_for_tokens(20)
        os.kill(server.worker(1), signal.SIGKILL)
        server.wait_serving(epoch=2)
        for stream in streams.finish():
            assert stream.content == undisturbed[calls.index(stream.call)]
