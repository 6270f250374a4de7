"""Qwen3.5's prediction head after pictures."""

import shutil

import pytest
import torch
import transformers

from phalanx.protos import shard_pb2 as pb
from tests.shard.models.heads.reference import ReferenceHead
from tests.shard.models.ranks import MAX_LEN
from tests.shard.runner.drafting.rig import DraftingRanks
from tests.vision.expected import transformers_inputs
from tests.vision.test_qwen3 import PARTS, VOCAB_SIZE, loaded  # noqa: F401


@pytest.mark.slow
@torch.no_grad()
def test_a_head_follows_chunks_that_cut_pictures(qwen3, loaded, tmp_path):  # noqa: F811
    (settings, prompt), folder = loaded, shutil.copytree(qwen3("qwen3_5"), tmp_path / "model")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    torch.manual_seed(0)
    (head := ReferenceHead(model)).add_to(folder)
    drafter = pb.Drafter(is_head=True, lanes=1, lane_tokens=MAX_LEN)
    with DraftingRanks(folder, 2, drafter, step_tokens=13, image_settings=settings, vocab_size=VOCAB_SIZE) as ranks:
        ranks.generate([prompt], 2, temperature=0)
    ((_, output, run),) = ranks.guessed

    hidden = model.model(**transformers_inputs(folder, "qwen3_5", PARTS)).last_hidden_state
    token_ids = [*prompt.token_ids[1:], *output]
    for _ in range(ranks.most_guesses):
        last = head.states(torch.tensor([token_ids]), hidden)[:, -1:]
        token_ids.append(int(model.lm_head(last)[..., :VOCAB_SIZE].argmax()))
        hidden = torch.cat([hidden, last], 1)
    assert run.token_ids == token_ids[-ranks.most_guesses :]
