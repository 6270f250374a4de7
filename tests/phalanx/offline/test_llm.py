"""LLM's arguments and results."""

import json
import logging
import math
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pydantic
import pytest
import torch

from phalanx import LLM, GuidedDecodingParams, SamplingParams, StructuredOutputsParams, TokensPrompt
from phalanx.client import Client
from phalanx.errors import ConfigError, InvalidRequestError, UnauthenticatedError

GREEDY = SamplingParams(temperature=0, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(tiny, template, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("llm") / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.7, "top_k": 1}')
    harmless = {"swap_space": 4, "disable_log_stats": True, "quantization": None, "enable_prefix_caching": None}
    # The queue is far shorter than the window, so that batches meet refusals.
    small = {"max_model_len": 128, "max_num_seqs": 16, "max_queued_requests": 4}
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PORT", "GRPC_PORT", "HOST", "API_KEY", "TENSOR_PARALLEL_SIZE"):
            patch.setenv(f"PHALANX_{name}", "nonsense")
        llm = LLM(folder, device="cpu", dtype=torch.float32, chat_template=template, **small, **harmless)
    with llm:
        yield llm


def test_results_are_those_of_transformers(llm, tiny):
    from transformers import AutoModelForCausalLM

    params = SamplingParams(max_tokens=5, n=2, logprobs=2, prompt_logprobs=1, ignore_eos=True)
    (result,) = llm.generate("Hello", params)
    tokenizer, model = llm.get_tokenizer(), AutoModelForCausalLM.from_pretrained(tiny)
    assert (result.prompt, result.prompt_token_ids, result.finished) == ("Hello", tokenizer.encode("Hello"), True)
    assert result.prompt_logprobs[0] is None
    assert [output.index for output in result.outputs] == [0, 1]
    assert result.outputs[0].token_ids != result.outputs[1].token_ids
    for output in result.outputs:
        ids = result.prompt_token_ids + output.token_ids
        rows = model(torch.tensor([ids])).logits[0, :-1, : len(tokenizer)].log_softmax(-1)
        positions = result.prompt_logprobs[1:] + output.logprobs
        for row, token_id, position, top in zip(rows, ids[1:], positions, [1] * 4 + [2] * 5, strict=True):
            assert set(position) == {token_id, *row.topk(top).indices.tolist()}
            for other, entry in position.items():
                assert entry.logprob == pytest.approx(row[other].item(), abs=1e-3)
                assert (entry.rank, entry.decoded_token) == ((row >= row[other]).sum(), tokenizer.decode([other]))
        chosen = [position[i].logprob for position, i in zip(output.logprobs, output.token_ids, strict=True)]
        assert output.cumulative_logprob == pytest.approx(sum(chosen))
        assert (output.finish_reason, output.stop_reason) == ("length", None)


def test_every_shape_of_prompt(llm):
    (expected,) = llm.generate("Hello", GREEDY)
    ids = expected.prompt_token_ids
    assert (len(expected.outputs[0].token_ids), expected.outputs[0].logprobs) == (16, None)
    shapes = [{"prompt": "Hello"}, TokensPrompt(prompt_token_ids=ids), ids, np.array(ids), torch.tensor(ids)]
    results = llm.generate(iter(shapes), GREEDY) + [llm.generate(shape, GREEDY)[0] for shape in shapes]
    assert [result.outputs for result in results] == [expected.outputs] * 10
    assert [result.prompt for result in results[:3]] == ["Hello", None, None]
    (cut,) = llm.generate("x" * 200 + "Hello", SamplingParams(temperature=0, truncate_prompt_tokens=5, ignore_eos=True))
    assert (cut.prompt_token_ids, cut.outputs) == (ids, expected.outputs)
    assert llm.generate([]) == []


def test_without_params_the_models_defaults_apply(llm):
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.7, top_k=1, max_tokens=16)
    assert llm.generate("Hello")[0].outputs == llm.generate("Hello", SamplingParams(temperature=0))[0].outputs


def test_constraints_and_stops(llm):
    class Answer(pydantic.BaseModel, extra="forbid"):
        ok: bool

    first = llm.generate("Hi", GREEDY)[0].outputs[0].token_ids[0]
    params = [
        SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"])),
        SamplingParams(guided_decoding=GuidedDecodingParams(regex="abcdef", backend="xgrammar"), stop="de"),
        SamplingParams(temperature=0, stop_token_ids=[first], detokenize=False),
        SamplingParams(structured_outputs=StructuredOutputsParams(json=Answer), max_tokens=None),
    ]
    *outputs, answer = [result.outputs[0] for result in llm.generate(["Hi"] * 4, params)]
    assert [(output.text, output.stop_reason) for output in outputs] == [("yes", None), ("abc", "de"), ("", first)]
    assert list(json.loads(answer.text)) == ["ok"]


def test_chat(llm):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    parts = [{"role": "user", "content": [{"type": "text", "text": "Ho"}]}]
    results = llm.chat([HELLO, parts], GREEDY, tools=tools, chat_template_kwargs={"greeting": "!"})
    results += llm.chat(HELLO, GREEDY, add_generation_prompt=False)
    results += llm.chat(parts, GREEDY, chat_template="<{{ messages[0].content }}>")
    prompts = ["[look]!user:Hi\n>", "[look]!user:Ho\n>", "user:Hi\n", "<Ho>"]
    assert [result.prompt for result in results] == prompts
    assert [result.outputs for result in results] == [result.outputs for result in llm.generate(prompts, GREEDY)]


def test_a_template_of_the_callers_loses_no_message_either(llm):
    messages = [{"role": "developer", "content": "Be brief."}, *HELLO]
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    assert llm.chat(messages, GREEDY)[0].prompt == "system:Be brief.\nuser:Hi\n>"
    assert llm.chat(messages, GREEDY, chat_template=template)[0].prompt == "Be brief.\n\nHi"


def test_a_batch_far_longer_than_the_queue_keeps_its_order(llm, capsys):
    params = [SamplingParams(max_tokens=1 + i % 3, logit_bias={i % 250: 100}) for i in range(300)]
    results = llm.generate([[1]] * 300, params)
    assert [result.outputs[0].token_ids for result in results] == [[i % 250] * (1 + i % 3) for i in range(300)]
    assert "300/300" in capsys.readouterr().err
    llm.generate("Hi", use_tqdm=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", GREEDY, "empty"),
        ("x" * 128, GREEDY, "128 tokens.*raise max_model_len"),
        ("\ud800", GREEDY, "Cannot send prompt"),
        (None, GREEDY, "It is None"),
        (math.nan, GREEDY, "It is nan"),
        ([], GREEDY, "no tokens"),
        ([10**6], GREEDY, "token id"),
        (HELLO, GREEDY, "give text"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, GREEDY, "is of type int"),
        ("a", SamplingParams(structured_outputs=StructuredOutputsParams(regex="(")), "regex"),
    ],
)
def test_a_bad_prompt_is_named(llm, prompt, params, message):
    with pytest.raises(InvalidRequestError, match=f"^Prompt 2: .*{message}") as raised:
        llm.generate(["a", "b", prompt, "d"], [GREEDY, GREEDY, params, GREEDY])
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), "2 prompts and 1 sampling_params"),
        (lambda llm: llm.generate("a", {"max_tokens": 1}), "SamplingParams"),
        (lambda llm: llm.generate("a", lora_request="x"), "lora_request"),
        (lambda llm: llm.chat("Hi"), "list of messages"),
        (lambda llm: llm.chat([HELLO, [{"role": "", "content": "a"}]]), "Prompt 1: .*role ''"),
        (lambda llm: llm.chat(HELLO, chat_template="{% if"), "chat template refuses"),
        (lambda _: SamplingParams(temprature=0), "did you mean temperature"),
        (lambda _: SamplingParams(temperature=-1), "temperature is -1"),
        (lambda _: SamplingParams(max_tokens="3"), "max_tokens"),
        (lambda _: SamplingParams(best_of=3), "best_of"),
        (lambda _: SamplingParams(bad_words=[" "]), "bad_words"),
        (lambda _: StructuredOutputsParams(regex="a", choice=["a"]), "exactly one"),
        (lambda _: LLM("m", tensor_paralel_size=2), "did you mean tensor_parallel_size"),
        (lambda _: LLM("m", tensor_parallel_size=0), "tensor_parallel_size is 0"),
        (lambda _: LLM("m", max_model_len="8q"), "max_model_len is '8q'"),
        (lambda _: LLM("m", pipeline_parallel_size=2), "pipeline_parallel_size"),
        (lambda _: LLM("m", port=8000), "takes no port"),
    ],
)
def test_bad_arguments_are_refused_by_name(llm, call, message):
    with pytest.raises(ValueError, match=message):
        call(llm)


def test_the_server_is_private(llm):
    (key,) = llm._config.server.api_key
    scheduler = psutil.Process(llm._server._child.pid)
    for process in (scheduler, *scheduler.children(recursive=True)):
        assert key not in f"{process.cmdline()}{process.environ()}"
    assert {c.laddr.ip.removeprefix("::ffff:") for c in scheduler.net_connections()} == {"127.0.0.1"}
    with Client(llm._server.address) as client, pytest.raises(UnauthenticatedError):
        client.generate("Hi")


def test_a_failed_start_is_one_exception(tmp_path, caplog, capfd):
    before = psutil.Process().children()
    with caplog.at_level(logging.WARNING), pytest.raises(ConfigError, match=r"^The model .* has no config\.json\.$"):
        LLM(tmp_path)
    assert (caplog.records, capfd.readouterr(), psutil.Process().children()) == ([], ("", ""), before)


def test_importing_the_package_imports_nothing_heavy():
    code = """
import sys, phalanx
assert not {"grpc", "phalanx.offline"} & sys.modules.keys()
from phalanx import *
assert not {"torch", "transformers", "multiprocessing.synchronize"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
