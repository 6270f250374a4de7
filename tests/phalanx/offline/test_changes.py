"""LLM's adapters, new weights and sleep."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from phalanx import LLM, SamplingParams
from phalanx.client import AdminClient, Client
from phalanx.errors import ConfigError, UnauthenticatedError, UnavailableError
from phalanx.lora.request import LoRARequest

pytestmark = pytest.mark.slow

GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True)
MATRIX = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.large)])
def llm(tiny, request):
    with LLM(
        tiny, device="cpu", dtype="float32", enable_lora=True, max_loras=1, data_parallel_size=request.param
    ) as llm:
        yield llm


def save_adapter(tiny, folder, seed):
    """Returns a folder that has the model with the adapter merged into it."""
    weights, draw = load_file(tiny / "model.safetensors"), torch.Generator().manual_seed(seed)
    outputs, inputs = weights[f"{MATRIX}.weight"].shape
    a, b = torch.randn(4, inputs, generator=draw) / 4, torch.randn(outputs, 4, generator=draw) / 4
    folder.mkdir(exist_ok=True)
    matrices = {f"base_model.model.{MATRIX}.lora_{name}.weight": each for name, each in (("A", a), ("B", b))}
    save_file(matrices, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8}))
    merged = shutil.copytree(tiny, folder.with_name(f"merged-{seed}"))
    weights[f"{MATRIX}.weight"] = weights[f"{MATRIX}.weight"].float() + 2 * b @ a
    save_file(weights, merged / "model.safetensors")
    return merged


def logprob(llm, adapter=None):
    (result,) = llm.generate("Hello", GREEDY, lora_request=adapter, use_tqdm=False)
    return result.outputs[0].cumulative_logprob


def test_each_prompt_gets_its_adapter_and_merged_weights_give_the_same(llm, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    merged = [save_adapter(tiny, tmp_path / name, seed) for seed, name in enumerate("ab")]
    adapters = [LoRARequest("same name", 1, "a"), LoRARequest("same name", 2, tmp_path / "b"), None]
    results = llm.generate(["Hello"] * 3, GREEDY, lora_request=adapters, use_tqdm=False)
    assert [result.lora_request for result in results] == adapters
    assert len({result.weights_id for result in results}) == 3
    expected = [result.outputs[0].cumulative_logprob for result in results]
    assert len({round(each, 2) for each in expected}) == 3
    for folder, wanted in zip([merged[0].name, merged[1], tiny], expected, strict=True):
        weights_id = llm.update_weights_from_disk(folder)
        assert logprob(llm) == pytest.approx(wanted, abs=1e-3)
    assert weights_id == results[2].weights_id


def test_files_are_read_again_only_on_request_and_idle_adapters_are_unloaded(llm, tiny, tmp_path):
    save_adapter(tiny, folder := tmp_path / "adapter", 0)
    first = logprob(llm, LoRARequest("x", 1, folder))
    save_adapter(tiny, folder, 1)
    assert logprob(llm, LoRARequest("x", 1, folder)) == first
    second = logprob(llm, LoRARequest("x", 1, folder, load_inplace=True))
    assert second != first
    assert {logprob(llm, LoRARequest("x", number, folder)) for number in range(2, 6)} == {second}
    with Client(llm._server.address, api_key=llm._config.server.api_key[0]) as client:
        assert len(client.model_info().adapters) == 2


def test_refusals_name_the_cause_and_change_nothing(llm, tmp_path):
    before = logprob(llm)
    with pytest.raises(ValueError, match=r"adapter_config\.json"):
        logprob(llm, LoRARequest("x", 9, tmp_path))
    with pytest.raises(ValueError, match="'unknown' does not exist"):
        logprob(llm, LoRARequest("unknown"))
    with pytest.raises(ValueError, match=str(tmp_path)):
        llm.update_weights_from_disk(tmp_path)
    with pytest.raises(ValueError, match="gives no embeddings"):
        llm.embed("Hello", use_tqdm=False)
    address, (api_key,) = llm._server.address, llm._config.server.api_key
    with AdminClient(address, admin_key=api_key) as admin, pytest.raises(UnauthenticatedError):
        admin.sleep()
    with pytest.raises(ConfigError, match="several servers"):
        AdminClient(f"{address},{address}", admin_key=api_key)
    assert logprob(llm) == before


def test_it_sleeps_and_wakes(llm):
    before = logprob(llm)
    llm.sleep(level=2)
    assert llm.is_sleeping()
    with pytest.raises(UnavailableError, match="asleep"):
        logprob(llm)
    llm.wake_up()
    assert (llm.is_sleeping(), logprob(llm)) == (False, before)
