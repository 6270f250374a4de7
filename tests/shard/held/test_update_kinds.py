"""Each kind of model can be checked dry, staged, and freed whole."""

import gc
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from phalanx.formats.sentence_model import DenseModule, Pooling
from phalanx.protos import shard_pb2 as pb
from tests.models import save_tiny
from tests.packing import save_packed
from tests.shard.held.rig import LocalWorker, new_load
from tests.shard.held.test_updates import mapped_chunks, new_set
from tests.shard.models import cases
from tests.shard.models.heads.reference import save_with_head
from tests.shard.runner.drafting.rig import draft_model


def save_kind(kind, folder):
    """Returns the slice's fields."""
    match kind:
        case "draft model":
            save_tiny(folder, "llama")
            return {"drafter": draft_model(shutil.copytree(folder, folder.with_name("draft")))}
        case "head":
            save_with_head(folder, "deepseek_v32")
            return {"drafter": pb.Drafter(is_head=True, lanes=1, lane_tokens=64)}
        case "tower":
            from tests.vision.models import QWEN3_PROCESSOR, save_qwen3

            save_qwen3(folder, "qwen3_vl")
            return {"image_settings": json.dumps(QWEN3_PROCESSOR)}
        case "gptq":
            save_tiny(dense := folder.with_name("dense"), "llama", num_hidden_layers=1, intermediate_size=128)
            save_packed(dense, folder, "gptq", 32, shuffled=True)
            return {}
        case "dense module":
            save_tiny(folder, "llama")
            (folder / "2_Dense").mkdir()
            save_file({"linear.weight": torch.ones(8, 96)}, folder / "2_Dense/model.safetensors")
            return {"pooling_json": Pooling("embed", 8, dense=(DenseModule("2_Dense", 96, 8, False),)).to_json()}
        case "encoder":
            from transformers import BertConfig, BertModel

            sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
            BertModel(BertConfig(vocab_size=257, **sizes)).save_pretrained(folder)
            return {"pooling_json": Pooling("embed", 64, is_encoder=True).to_json()}
        case "adapters" | "transformers":
            save_tiny(folder, "llama")
            return {"lora": pb.LoraSlots(slots=2, max_rank=8)} if kind == "adapters" else {"model_impl": kind}
    cases.save_case(folder, kind)[1](folder)
    return {}


FULL_COLLECTION = gc.collect
QUICK = "draft model", "dense module", "encoder", "adapters"
OTHERS = "head", "tower", "gptq", "transformers", "gpt_oss", "qwen3_5", "nemotron_h", "phi3-longrope", "gpt2"


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*QUICK, *(pytest.param(kind, marks=pytest.mark.large) for kind in OTHERS)])
def test_an_update(tmp_path, key, monkeypatch, kind):
    if kind in ("tower", "transformers"):
        # Only a full collection frees torch's modules.
        monkeypatch.setattr(gc, "collect", FULL_COLLECTION)
    others, worker = mapped_chunks(), LocalWorker()
    (folder := tmp_path / "model").mkdir()
    load = new_load(folder, key, **save_kind(kind, folder))
    load.tuning.SetInParent()
    load.identity.pin_key = key
    load.identity.weights_id = worker.load(load).weights_id
    worker.rank.join(worker.reporter.status.epoch, pb.Join(num_blocks=0 if kind == "encoder" else 16, num_states=2))
    before, old_chunks = worker.step_canary(0), mapped_chunks() - others
    shutil.rmtree(tmp_path / "draft", ignore_errors=True)

    old, expected = pb.WeightSet(files=load.slice, identity=load.identity), load.identity.weights_id
    for is_files_only in True, False:
        answer = worker.stage(old, new := new_set(load, folder, is_files_only=is_files_only))
        assert (answer.problem, answer.weights_id) == ("", expected)
    new.identity.weights_id = expected
    worker.stage(new)
    assert old_chunks and not old_chunks & mapped_chunks()
    assert worker.step_canary(1) == before
