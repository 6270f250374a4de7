"""Sampling and structured output over gRPC, on one server with a random model on two shards."""

import json
import re
import shutil
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema_rs
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from phalanx.client import Client
from phalanx.errors import InvalidRequestError, UnauthenticatedError
from tests.commands import grpc_health

END, VOCABULARY, CONTEXT, KEY = 256, 257, 700, "sesame"
PROMPT = [(7 * i) % 256 for i in range(100)]
TEMPLATE = (
    "{% for m in messages %}{{ m | tojson }}{% endfor %}{{ tools | tojson }}{{ mood }}{{ add_generation_prompt }}"
)
CHAT = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": -3, "maximum": 20_000_000_000},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"tag": {"anyOf": [{"enum": ["é", None]}, {"type": "string", "pattern": "^[a-c]{2}$"}]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "enrol", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "ping"}},
]


@pytest.fixture(scope="module")
def server(faulty, tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("options") / "model")
    (folder / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 5}')
    flags = {
        "--model": folder,
        "--tokenizer": tiny,
        "--chat-template": TEMPLATE,
        "--api-key": KEY,
        "--dtype": "float32",
        "--device": "cpu",
        "--max-model-len": CONTEXT,
        "--max-num-batched-tokens": 80,
        "-tp": 2,
    }
    always = "--enable-chunked-prefill", "--enable-prefix-caching", "--disable-log-requests", "--enforce-eager"
    server = faulty.serve(*(word for pair in flags.items() for word in pair), *always)
    server.wait_serving()
    return server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address("grpc"), api_key=KEY) as client:
        yield client


@pytest.fixture(scope="module")
def oracle(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    return lambda token_ids: model(torch.tensor([token_ids])).logits[0, :, :VOCABULARY].detach().double()


def every(response):
    return [response, *response.others]


def grammar_process(server):
    (process,) = (c for c in psutil.Process(server.pid).children() if "grammars" in " ".join(c.cmdline()))
    return process


def test_only_health_needs_no_key(server, client):
    assert grpc_health(server.address("grpc")) == "SERVING"
    for key, problem in ((None, "missing"), ("sesam", "wrong")):
        with Client(server.address("grpc"), api_key=key) as stranger:
            for call in (stranger.model_info, lambda: stranger.generate("a"), lambda: list(stranger.stream("a"))):
                with pytest.raises(UnauthenticatedError, match=problem):
                    call()


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.6}, {"top_k": 12, "top_p": 0.8}, {"temperature": 1.5, "min_p": 0.2, "logit_bias": {9: 3}}],
)
def test_frequencies_match_the_exact_distribution(client, oracle, settings):
    logits = oracle([1, 2])[-1]
    for token_id, bias in settings.get("logit_bias", {}).items():
        logits[token_id] += bias
    ranked, order = (logits / settings.get("temperature", 1)).softmax(-1).sort(descending=True)
    ranked = ranked[: settings.get("top_k")]
    ranked = ranked[ranked.cumsum(0) - ranked < settings.get("top_p", 2) * ranked.sum()]
    ranked = ranked[ranked >= settings.get("min_p", 0) * ranked[0]]

    responses = (client.generate([1, 2], max_tokens=1, n=128, seed=128 * i, **settings) for i in range(16))
    counts = Counter(choice.token_ids[0] for response in responses for choice in every(response))
    assert set(counts) <= set(order[: len(ranked)].tolist())
    expected = 2048 * ranked / ranked.sum()
    seen = torch.tensor([counts[token_id] for token_id in order[: len(ranked)].tolist()])
    common = expected >= 5
    chi_square = ((seen - expected).square() / expected)[common].sum()
    assert torch.special.gammaincc(common.sum() / 2, chi_square / 2) > 0.001


def test_completion_i_of_n_is_that_of_seed_plus_i_streamed_or_not(client):
    options = {"max_tokens": 9, "ignore_eos": True}
    alone = [client.generate(PROMPT, seed=5 + i, **options) for i in range(3)]
    together = every(client.generate(PROMPT, seed=5, n=3, **options))
    assert [(c.index, c.token_ids, c.text) for c in together] == [(i, a.token_ids, a.text) for i, a in enumerate(alone)]
    parts = list(client.stream(PROMPT, seed=5, n=3, **options))
    assert ["".join(p.text for p in parts if p.index == i) for i in range(3)] == [a.text for a in alone]
    assert len({tuple(a.token_ids) for a in alone}) == 3


def test_prompt_logprobs_are_those_of_transformers_even_if_the_prompt_is_cached(client, oracle):
    expected = oracle(PROMPT).log_softmax(-1)[:-1]
    client.generate(PROMPT, max_tokens=1)
    scores = client.generate(PROMPT, max_tokens=2, prompt_logprobs=2).prompt_logprobs
    chosen = expected[range(99), PROMPT[1:]]
    assert [score.logprob for score in scores] == pytest.approx(chosen.tolist(), abs=1e-4)
    assert [score.rank for score in scores] == ((expected > chosen[:, None]).sum(-1) + 1).tolist()
    assert [list(score.top_token_ids) for score in scores] == expected.topk(2).indices.tolist()
    assert not client.generate([1], max_tokens=1, prompt_logprobs=0).prompt_logprobs


def test_nothing_ends_a_completion_before_min_tokens(client):
    (a,) = client.tokenize("a")
    ended = client.generate(PROMPT, min_tokens=4, logit_bias={END: 100})
    assert (len(ended.token_ids), ended.token_ids[-1], ended.WhichOneof("stop_reason")) == (5, END, None)
    stopped = client.generate(PROMPT, min_tokens=2, logit_bias={a: 100}, stop_token_ids=[a])
    assert (len(stopped.token_ids), stopped.stop_token_id) == (3, a)
    cut = client.generate(PROMPT, min_tokens=3, logit_bias={a: 100}, stop="aa")
    assert (cut.text, cut.stop_string) == ("aaa", "aa")


def test_stops_and_special_tokens_can_be_kept(client):
    (a,) = client.tokenize("a")
    keep = {"include_stop_str_in_output": True}
    assert client.generate(PROMPT, logit_bias={a: 100}, stop="aa", **keep).text == "aa"
    assert client.generate(PROMPT, logit_bias={a: 100}, stop_token_ids=[a], **keep).text == "a"
    ends = {"logit_bias": {END: 100}, "ignore_eos": True, "max_tokens": 2}
    assert [client.generate(PROMPT, skip_special_tokens=skip, **ends).text for skip in (None, False)] == [
        "",
        "<end>" * 2,
    ]


def test_the_models_defaults_fill_only_what_is_unset_and_only_if_asked(client):
    greedy = client.generate(PROMPT, temperature=0, max_tokens=5).token_ids
    assert client.generate(PROMPT, model_defaults=True).token_ids == greedy
    drawn = client.generate(PROMPT, seed=1, max_tokens=7).token_ids
    assert drawn[:5] != greedy
    assert client.generate(PROMPT, seed=1, max_tokens=7, top_k=-1, model_defaults=True).token_ids == drawn


@pytest.mark.parametrize(("kept", "tokens"), [(3, 3), (-1, CONTEXT - 2)])
@pytest.mark.parametrize("length", [CONTEXT, 500_000])
def test_truncation_keeps_the_end(client, length, kept, tokens):
    prompt, options = "x" * length + "abc", {"max_tokens": 2, "temperature": 0}
    truncated = client.generate(prompt, truncate_prompt_tokens=kept, **options)
    assert truncated.usage.prompt_tokens == tokens
    assert truncated.token_ids == client.generate(prompt[-tokens:], **options).token_ids


def test_the_template_sees_tools_calls_and_variables(client):
    call = {"id": "c", "type": "function", "function": {"name": "ping", "arguments": {"a": 1}}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "x", "tool_call_id": "c"}]
    token_ids = client.tokenize(messages, tools=TOOLS[1:], template_variables={"mood": "glad"})
    shown = [{"role": "assistant", "content": "", "tool_calls": [call]}, messages[1], TOOLS[1:]]
    assert client.detokenize(token_ids).text == "".join(map(json.dumps, shown)) + "gladTrue"


def test_200_samples_of_a_schema_all_validate(client):
    responses = [client.generate(PROMPT[:3], json_schema=SCHEMA, n=100, seed=seed) for seed in (0, 100)]
    values = [json.loads(choice.text) for response in responses for choice in every(response)]
    assert len(values) == 200
    assert [value for value in values if not jsonschema_rs.is_valid(SCHEMA, value)] == []
    assert len(set(map(repr, values))) > 150


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[a-f]{3}-[0-9]+"}, r"[a-f]{3}-[0-9]+"),
        ({"choice": ["yes", 'a "b" \\', "😀 是"]}, r'yes|a "b" \\|😀 是'),
        ({"grammar": 'start: "(" start? ")"'}, r"(\(+)(\)+)"),
        ({"grammar": 'root ::= "x" [0-9] ("," [0-9])?'}, r"x\d(,\d)?"),
        ({"json_object": True, "logit_bias": {92: 100}}, r"\{\}"),
        # Nothing else may rule out all that the grammar allows, or keep a complete output from ending.
        ({"choice": ["ab"], "min_tokens": 9, "ignore_eos": True, "top_k": 1, "repetition_penalty": 1e38}, "ab"),
    ],
)
def test_the_output_matches_its_constraint(client, constraint, pattern):
    for choice in every(client.generate(PROMPT[:3], n=4, seed=0, **constraint)):
        assert re.fullmatch(pattern, choice.text)
        assert choice.finish_reason == "stop"


def test_forced_calls_are_whole_and_valid(client):
    required = every(client.generate(CHAT, tools=TOOLS, tool_choice="required", n=8, seed=0))
    named = client.generate(CHAT, tools=TOOLS, tool_choice=TOOLS[0], seed=0)
    assert {(choice.text, choice.finish_reason) for choice in [*required, named]} == {("", "tool_calls")}
    assert [call.name for call in named.tool_calls] == ["enrol"]
    calls = [call for choice in required for call in choice.tool_calls]
    assert {call.name for call in calls} == {"enrol", "ping"}
    assert len({call.id for call in calls}) == len(calls) > 8
    for call in calls:
        assert jsonschema_rs.is_valid(SCHEMA if call.name == "enrol" else {"const": {}}, json.loads(call.arguments))
    cut = client.generate(CHAT, tools=TOOLS, tool_name="ping", max_tokens=5)
    assert (cut.text, cut.finish_reason, list(cut.tool_calls)) == ('{"nam', "length", [])


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(20_000)}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 0}, "n is 0"),
        ({"n": 129}, "n is 129"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens is 3"),
        ({"logit_bias": {-1: 1}}, "logit_bias is -1"),
        ({"logit_bias": {VOCABULARY: 1}}, "logit_bias is 257"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias is nan"),
        ({"prompt_logprobs": 21}, "prompt_logprobs is 21"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens is 0"),
        ({"json_schema": {"type": "nope"}}, "JSON schema.*nope"),
        ({"json_schema": {"type": "string", "pattern": "("}}, "JSON schema"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "file:///nowhere"}}, "JSON schema"),
        ({"json_schema": "{"}, "JSON schema"),
        ({"json_schema": CHAIN}, "JSON schema"),
        ({"regex": "(" * 9999}, "regex"),
        ({"regex": "a" * (2**20 + 1)}, "at most 1,048,576"),
        ({"choice": []}, "no choices"),
        ({"grammar": "start: missing"}, "grammar.*missing"),
        ({"regex": "a", "choice": ["a"]}, "only one"),
        ({"tools": TOOLS}, "--tool-call-parser"),
        ({"tools": TOOLS * 2}, "unique"),
        ({"tools": TOOLS, "tool_name": "pong"}, "'pong' is not among"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": "required", "regex": "a"}, "other output constraint"),
        ({"template_variables": {"chat_template": "{{ 1 }}"}}, "chat_template cannot be set"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(client, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        client.generate(CHAT, **options)


def test_a_stuck_or_dead_grammar_process_holds_up_only_grammars_and_changes_nothing(server, client):
    options = {"regex": "[a-z]{300}", "seed": 3}
    expected, stream = client.generate([1], **options).text, client.stream([1], **options)
    text = next(stream).text
    (process := grammar_process(server)).suspend()
    assert len(client.generate([1], max_tokens=50, ignore_eos=True).token_ids) == 50
    assert server.status()["requests"]["running"] == 1
    process.send_signal(signal.SIGKILL)
    assert text + "".join(part.text for part in stream) == expected
    assert server.status()["epoch"] == 1


@pytest.mark.parametrize("rank", [0, 1])
def test_every_option_survives_a_recovery(faulty, server, client, rank):
    calls = [
        (PROMPT * 6, {"prompt_logprobs": 1, "max_tokens": 2}),
        (PROMPT, {"json_schema": SCHEMA, "n": 3}),
        (PROMPT, {"min_tokens": 30, "logit_bias": {END: 100, 5: 2}, "logprobs": 1}),
        (CHAT, {"tools": TOOLS, "tool_name": "enrol"}),
    ]

    def run(call):
        choices = every(client.generate(call[0], seed=1, **call[1]))
        return [(c.token_ids, c.logprobs, c.prompt_logprobs, [t.arguments for t in c.tool_calls]) for c in choices]

    expected, epoch = list(map(run, calls)), server.status()["epoch"]
    with ThreadPoolExecutor(4) as pool:
        stream = client.stream([1], regex="[a-z]{300}", seed=3)
        text, results = next(stream).text, pool.map(run, calls)
        faulty.inject("exception", rank, at="decode")
        assert list(results) == expected
        assert text + "".join(part.text for part in stream) == client.generate([1], regex="[a-z]{300}", seed=3).text
    assert server.status()["epoch"] == epoch + 1
    assert KEY not in repr(faulty.crash_reports()) + repr(server.log())
    assert "[a-z]" not in repr(faulty.crash_reports())
