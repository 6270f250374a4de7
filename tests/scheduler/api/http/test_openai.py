"""The OpenAI API through its SDK, on one server with a random model whose tokens are bytes, and one word."""

import json
import re

import jsonschema_rs
import openai
import pytest
import schemathesis
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from phalanx import __version__
from phalanx.errors import NotFoundError
from tests.commands import http_code, phalanx
from tests.scheduler.api.http.calls import CHAT, CHATS, COMPLETIONS, TEMPLATE, ask, begin, events, refusal, sdk

# The SDK marks completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

WORD, VOCABULARY, CONTEXT, MODEL = 257, 258, 600, "team/tiny"
SCHEMA = {
    "type": "object",
    "properties": {"age": {"type": "integer", "minimum": 19_999_999_990, "maximum": 20_000_000_000}},
    "required": ["age"],
    "additionalProperties": False,
}
AGE = r'\{"age": ?(1999999999\d|20000000000)\}'
TOOLS = [
    {"type": "function", "function": {"name": "enrol", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "ping"}},
]


@pytest.fixture(scope="module")
def server(shards, tiny, tmp_path_factory):
    tokenizer, folder = AutoTokenizer.from_pretrained(tiny), tmp_path_factory.mktemp("tokenizer")
    tokenizer.add_tokens(["phalanx"])
    tokenizer.save_pretrained(folder)
    flags = "--served-model-name", MODEL, "alias", "--api-key", "sesame", "other", "--chat-template", TEMPLATE
    more = "--max-model-len", CONTEXT, "--dtype", "float32", "--tool-call-parser", "hermes", "--tokenizer", folder
    with shards.serving(tiny, 1, *flags, *more) as server:
        yield server
        assert server.status()["epoch"] == 1
        assert server.complaints() == []


@pytest.fixture(scope="module")
def client(server):
    with sdk(server) as client:
        yield client


@pytest.fixture(scope="module")
def complete(client):
    return lambda prompt="abc", **options: _create(client.completions, {"prompt": prompt, **options})


@pytest.fixture(scope="module")
def chat(client):
    return lambda messages=CHAT, **options: _create(client.chat.completions, {"messages": messages, **options})


def _create(resource, options):
    own = {name: options.pop(name) for name in ("prompt", "messages", "stream") if name in options}
    reply = resource.create(model=MODEL, **own, extra_body={"seed": 0, **options})
    return list(reply) if own.get("stream") else reply


def tokens_of(server, text):
    return ask(server, "/tokenize", {"prompt": text})[1]["tokens"]


def text_of(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(choice.text if hasattr(choice, "text") else choice.delta.content or "" for choice in choices)


def too_long(tokens):
    """LiteLLM and LangChain look for these words."""
    return (
        f"400 This model's maximum context length is {CONTEXT} tokens, at least one of them for the output, "
        f"and the prompt has {tokens} tokens (context_length_exceeded)"
    )


def test_the_key_guards_all_but_probes_and_the_schema(server):
    assert [http_code(server, path) for path in ("/health", "/live", "/docs", "/openapi.json")] == [200] * 4
    for path in ("/status", "/status/", "/version", "/v1/models", "/docs/../status", "/nowhere"):
        assert refusal(server, path, headers={}).startswith("401 The API key is missing")
    for path in (COMPLETIONS, CHATS, "/tokenize", "/detokenize"):
        assert refusal(server, path, {}, {"authorization": "Bearer sésame"}).startswith("401 The API key is wrong")
    with sdk(server, "other") as friend, sdk(server, "sesam") as stranger:
        assert friend.models.list().data
        with pytest.raises(openai.AuthenticationError):
            stranger.models.list()
    status = "status", "--url", server.address("http")
    assert "needs an API key; set --api-key" in phalanx(*status).stderr
    assert "serving" in phalanx(*status, "--api-key", "sesame").stdout


def test_models_and_version(server, client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(MODEL, CONTEXT), ("alias", CONTEXT)]
    assert client.models.retrieve(MODEL).id == MODEL
    assert client.completions.create(model="alias", prompt="a", max_tokens=1).model == "alias"
    with server.client() as grpc_client:
        weights_id = grpc_client.model_info().weights_id
    assert client.completions.create(model=MODEL, prompt="a", max_tokens=1).system_fingerprint == weights_id != ""
    assert ask(server, "/version") == (200, {"version": __version__})
    with pytest.raises(openai.NotFoundError, match="'gpt' does not exist; this server has team/tiny, alias"):
        client.models.retrieve("gpt")
    for path in (COMPLETIONS, CHATS, "/tokenize", "/detokenize"):
        assert refusal(server, path, {"model": "gpt", "prompt": "a", "messages": CHAT, "tokens": []}).startswith("404")
    assert refusal(server, "/v1/moderations", {}).startswith("404 Not Found: POST /v1/moderations")
    assert refusal(server, COMPLETIONS).startswith("405")


def test_a_completion_is_that_of_grpc_and_has_16_tokens_by_default(server, complete):
    options = {"seed": 4, "temperature": 0.9, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "ignore_eos": True}
    options |= {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.2, "logit_bias": {7: 2}}
    with server.client() as grpc_client:
        expected = grpc_client.generate("abc", max_tokens=16, **options)
    (choice,) = complete(**options, return_token_ids=True).choices
    assert (choice.text, choice.token_ids, choice.finish_reason) == (expected.text, expected.token_ids, "length")
    assert choice.prompt_token_ids == tokens_of(server, "abc")
    assert complete("a" * (CONTEXT - 20), max_tokens=None, ignore_eos=True).usage.completion_tokens == 20


def test_batches_of_text_or_ids_streamed_or_not(server, complete):
    prompts, options = ["one", "three"], {"max_tokens": 6, "ignore_eos": True}
    alone = [complete(prompt, seed=i, **options).choices[0].text for prompt in prompts for i in range(2)]
    assert len(set(alone)) == 4
    assert complete(tokens_of(server, "one"), **options).choices[0].text == alone[0]
    for batch in (prompts, [tokens_of(server, prompt) for prompt in prompts]):
        whole = complete(batch, n=2, **options)
        assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(alone))
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (8, 24, 32)
        chunks = complete(batch, n=2, stream=True, stream_options={"include_usage": True}, **options)
        assert [text_of(chunks, index) for index in range(4)] == alone
        assert [chunk.usage for chunk in chunks] == [None] * (len(chunks) - 1) + [whole.usage]


def test_a_chat_stream_has_a_role_then_text_then_usage(chat):
    messages, options = [{"role": "user", "content": "Unseen " * 9}], {"max_completion_tokens": 7, "max_tokens": 2}
    whole = chat(messages, ignore_eos=True, **options)
    usage = {"include_usage": True, "continuous_usage_stats": True}
    first, *middle, last = chunks = chat(messages, ignore_eos=True, stream=True, stream_options=usage, **options)
    assert (first.object, first.choices[0].delta.role, last.choices) == ("chat.completion.chunk", "assistant", [])
    assert text_of(chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in middle] == [None] * (len(middle) - 1) + ["length"]
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert (counts[0], counts[-2:], sorted(counts)) == (0, [7, 7], counts)
    assert whole.usage.prompt_tokens_details.cached_tokens < 32
    assert last.usage.prompt_tokens_details.cached_tokens == (whole.usage.prompt_tokens - 1) // 16 * 16


def test_the_request_id_is_taken_and_echoed(client):
    create, mine = client.completions.with_raw_response.create, {"X-Request-Id": "mine"}
    for stream in (False, True):
        raw = create(model=MODEL, prompt="a", max_tokens=1, stream=stream, extra_headers=mine)
        (reply,) = raw.parse() if stream else [raw.parse()]
        assert (raw.headers["x-request-id"], reply.id) == ("mine", "cmpl-mine")
    raw = create(model=MODEL, prompt="a", max_tokens=1)
    assert raw.parse().id == "cmpl-" + raw.headers["x-request-id"]
    assert create(model=MODEL, prompt="a", extra_body={"request_id": "é\r\n"}).parse().id == "cmpl-é\r\n"
    with pytest.raises(openai.BadRequestError) as caught:
        create(model=MODEL, prompt="", extra_headers=mine)
    assert caught.value.request_id == "mine"


def test_echo_scores_the_prompt_as_transformers_does(server, complete, tiny):
    prompt = "To be, é? " * 30
    token_ids = tokens_of(server, prompt)
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    expected = model(torch.tensor([token_ids])).logits[0, :-1, :VOCABULARY].detach().log_softmax(-1)
    chosen = pytest.approx(expected[range(len(expected)), token_ids[1:]].tolist(), abs=1e-3)

    reply = complete(token_ids, echo=True, max_tokens=0, logprobs=2, prompt_logprobs=1)
    (choice,), scores = reply.choices, reply.choices[0].logprobs
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (prompt, "length", 0)
    assert (scores.token_logprobs[0], scores.top_logprobs[0], choice.prompt_logprobs[0]) == (None, None, None)
    assert scores.token_logprobs[1:] == chosen
    assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)
    assert scores.tokens[6:10] == [" ", r"bytes:\xc3", r"bytes:\xa9", "?"]
    assert scores.text_offset[6:10] == [6, 7, 8, 8]
    own = [entry[str(token_id)] for entry, token_id in zip(choice.prompt_logprobs[1:], token_ids[1:], strict=True)]
    assert [entry["logprob"] for entry in own] == chosen
    assert [len(entry) for entry in choice.prompt_logprobs[1:]] == [1 + (entry["rank"] > 1) for entry in own]

    options = {"echo": True, "logprobs": 1, "guided_choice": ["xyz"]}
    (whole,), chunks = complete(prompt, **options).choices, complete(prompt, stream=True, **options)
    assert whole.text == text_of(chunks) == prompt + "xyz"
    assert whole.logprobs.text_offset[-4:] == [300, 301, 302, 303]
    for name, values in whole.logprobs:
        assert [value for chunk in chunks for value in getattr(chunk.choices[0].logprobs, name)] == values
    assert complete("abcdef", echo=True, max_tokens=0, truncate_prompt_tokens=2).choices[0].text == "ef"


@pytest.mark.parametrize("max_tokens", range(1, 12))
def test_only_whole_characters_are_sent_and_logprobs_have_the_bytes(server, chat, max_tokens):
    data = "😀是\u2028!".encode()[:max_tokens]
    options = {"guided_choice": ["😀是\u2028!"], "max_tokens": max_tokens, "logprobs": True, "top_logprobs": 2}
    (whole,) = chat(**options).choices
    assert whole.message.content == data.decode(errors="ignore")
    assert [entry.bytes for entry in whole.logprobs.content] == [[byte] for byte in data]
    assert {len(entry.top_logprobs) for entry in whole.logprobs.content} == {2}
    chunks = events(begin(server, CHATS, {"messages": CHAT, "stream": True, **options}).getresponse().read())
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == whole.message.content


@pytest.mark.parametrize("stop", ["cde", ["zz", "cde"], "c😀"])
def test_no_part_of_a_stop_string_is_sent(complete, chat, stop):
    found = stop if isinstance(stop, str) else stop[1]
    options = {"guided_choice": [f"acdb{found}f"], "stop": stop}
    for create in (complete, chat):
        chunks = create(stream=True, **options)
        (last,) = chunks[-1].choices
        assert (text_of(chunks), last.finish_reason, last.stop_reason) == ("acdb", "stop", found)
    assert complete(**options).choices[0].text == "acdb"
    assert complete(include_stop_str_in_output=True, **options).choices[0].text == "acdb" + found


@pytest.mark.parametrize(("stop", "text"), [("lan", "pha"), ("xph", "phalan"), ("p", "")])
def test_a_stop_string_can_end_inside_a_token(complete, chat, stop, text):
    options = {"logit_bias": {WORD: 100}, "stop": stop}
    for chunks in (complete(stream=True, **options), chat(stream=True, **options), [complete(**options)]):
        assert (text_of(chunks), chunks[-1].choices[0].finish_reason) == (text, "stop")


def test_the_template_sees_parts_calls_tools_and_variables(server, chat):
    call = {"id": "c", "type": "function", "function": {"name": "ping", "arguments": '{"a": 1}'}}
    parts = [{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": parts, "tool_call_id": "c"}]
    options = {"tools": TOOLS[1:], "chat_template_kwargs": {"mood": "glad"}, "add_generation_prompt": False}
    _, reply = ask(server, "/tokenize", {"messages": messages, "return_token_strs": True, **options})
    assert (reply["count"], reply["max_model_len"], reply["token_strs"][0]) == (len(reply["tokens"]), CONTEXT, "{")
    assert chat(messages, max_tokens=1, return_token_ids=True, **options).prompt_token_ids == reply["tokens"]
    call["function"]["arguments"] = {"a": 1}
    shown = [{"role": "assistant", "content": "", "tool_calls": [call]}, messages[1] | {"content": "x\ny"}, TOOLS[1:]]
    prompt = "".join(map(json.dumps, shown)) + "gladFalse"
    assert ask(server, "/detokenize", {"tokens": reply["tokens"]}) == (200, {"prompt": prompt})


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}, AGE),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"92": 100}}, r"\{\}"),
        ({"structured_outputs": {"json_object": True}, "logit_bias": {"92": 100}}, r"\{\}"),
        ({"structured_outputs": {"json": SCHEMA}}, AGE),
        ({"structured_outputs": {"regex": "[a-c]{4}"}, "response_format": {"type": "text"}}, "[a-c]{4}"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"structured_outputs": {"grammar": 'root ::= "x" [0-9]'}}, r"x\d"),
        ({"guided_json": json.dumps(SCHEMA)}, AGE),
        ({"guided_regex": "[a-c]{4}"}, "[a-c]{4}"),
        ({"guided_grammar": 'start: "x" /[0-9]/'}, r"x\d"),
    ],
)
def test_every_name_for_a_constraint_is_enforced(complete, chat, options, pattern):
    assert re.fullmatch(pattern, complete(max_tokens=40, **options).choices[0].text)
    assert re.fullmatch(pattern, chat(**options).choices[0].message.content)


def test_tool_calls_are_the_same_whole_and_as_the_sdk_assembles_them(server, client, chat):
    (named,) = chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "enrol"}}).choices
    (call,) = named.message.tool_calls
    assert (named.finish_reason, named.message.content, call.function.name) == ("tool_calls", None, "enrol")
    assert re.fullmatch(AGE, call.function.arguments)

    def calls(reply):
        return [
            [(c.function.name, c.function.arguments) for c in one.message.tool_calls or ()] for one in reply.choices
        ]

    options = {"tools": TOOLS, "tool_choice": "required", "n": 4, "seed": 0}
    expected = calls(chat(**options))
    with client.chat.completions.stream(model=MODEL, messages=CHAT, **options) as stream:
        assert calls(stream.until_done().current_completion_snapshot) == expected
    assert max(map(len, expected)) > 1
    assert {len(one) for one in calls(chat(**options, parallel_tool_calls=False))} == {1}

    written = 'So.<tool_call>{"name": "ping", "arguments": {}}</tool_call>'
    automatic = chat(tools=TOOLS, guided_choice=[written], logit_bias={tokens_of(server, "S")[0]: 100})
    assert (automatic.choices[0].message.content, calls(automatic)) == ("So.", [[("ping", "{}")]])
    assert chat(tools=TOOLS, tool_choice="none", guided_choice=[written]).choices[0].message.content == written


def test_the_context_has_one_boundary(server, complete):
    for prompt in ("a" * (CONTEXT - 1), [1] * (CONTEXT - 1)):
        assert complete(prompt, ignore_eos=True).usage.total_tokens == CONTEXT
    for length in (CONTEXT, CONTEXT + 1):
        for prompt in ("a" * length, [1] * length, ["a", "a" * length]):
            assert too_long(length) in refusal(server, COMPLETIONS, {"prompt": prompt})
    body = {"messages": [{"role": "user", "content": "a" * CONTEXT}]}
    length = ask(server, "/tokenize", body)[1]["count"]
    assert too_long(length) in refusal(server, CHATS, body)


def test_seeds_and_extreme_settings(complete):
    def drawn(**options):
        return complete(ignore_eos=True, return_token_ids=True, logprobs=1, **options).choices[0].token_ids

    for value in (0, -1, 2**63 - 1, -(2**63)):
        assert drawn(seed=value, n=2) == drawn(seed=value) != drawn(seed=None)
    for name in ("temperature", "top_p"):
        assert drawn(**{name: 1e-4}) == drawn(**{name: 1e-40}) == drawn(**{name: 1e-300}) == drawn(temperature=0)
    for options in ({"temperature": 3e38}, {"repetition_penalty": 1e-300}, {"top_k": 2**31 - 1}):
        assert len(drawn(**options)) == 16
    hot = complete(temperature=100, n=8, ignore_eos=True, return_token_ids=True)
    assert 200 < max(token_id for choice in hot.choices for token_id in choice.token_ids) < VOCABULARY


def test_neutral_harmless_and_unknown_fields_change_nothing(server, complete):
    neutral = {"best_of": 1, "use_beam_search": False, "suffix": "", "bad_words": [], "length_penalty": 1.0}
    others = {"user": "me", "metadata": {"a": "b"}, "max_token": 1, "stop": None, "n": None, "audio": None}
    assert complete(**neutral, **others).choices == complete().choices
    server.logged(event="Ignoring a field of requests", field="max_token")


def _schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        *(({"prompt": prompt}, "prompt (is empty|has no tokens)") for prompt in ("", [""], [], [[]], ["a", ""])),
        *(({"prompt": [i]}, f"prompt is {i}") for i in (-1, VOCABULARY, 2**70)),
        *(({"logit_bias": {i: 1}}, f"logit_bias is {i}") for i in (-1, VOCABULARY)),
        *(({"stop_token_ids": [i]}, f"stop_token_ids is {i}") for i in (-1, VOCABULARY)),
        *(({"seed": value}, f"seed is {value}") for value in (2**63, 2**64)),
        *(({name: 2**31}, f"{name} is wrong") for name in ("top_k", "max_tokens", "min_tokens")),
        *(({name: 1e39}, f"{name} is wrong") for name in ("temperature", "repetition_penalty")),
        ({"prompt": [1, "a"]}, r"prompt\[1\] is wrong"),
        ({"prompt": [True]}, r"prompt\[0\] is wrong"),
        ({"logit_bias": {"a": 1}}, "logit_bias.a is wrong"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"n": 129}, "n is 129"),
        ({"stop": ["a"] * 65}, "stop strings is 65"),
        ({"messages": []}, "messages is 0"),
        ({"messages": [{"content": "a"}]}, r"messages\[0\].role is wrong: field required"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, r"content\[0\] has no image_url"),
        ({"messages": CHAT, "top_logprobs": 2}, "top_logprobs needs logprobs"),
        ({"messages": CHAT, "tools": [{"type": "custom"}]}, r"tools\[0\].type is wrong"),
        ({"messages": CHAT, "chat_template_kwargs": {"chat_template": "a"}}, "chat_template cannot be set"),
        (_schema_format({"type": "nope"}), "JSON schema.*nope"),
        (_schema_format({"type": "string", "pattern": "("}), "JSON schema"),
        (_schema_format(None), "json_schema.schema is missing"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type is wrong"),
        ({"structured_outputs": {"regexp": "a"}}, "needs one of"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "whitespace_pattern is not supported"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex and response_format"),
        ({"guided_choice": []}, "no choices"),
        *(
            ({name: value}, f"{name} is not supported")
            for name, value in {
                "best_of": 2,
                "use_beam_search": True,
                "suffix": "a",
                "chat_template": "a",
                "audio": {"voice": "a"},
                "modalities": ["audio"],
            }.items()
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(server, fields, cause):
    routes = {COMPLETIONS: {"prompt": "a"}, CHATS: {"messages": CHAT}}
    for path in [COMPLETIONS] if "prompt" in fields else [CHATS] if "messages" in fields else routes:
        for stream in (False, True):
            assert re.match(f"400 .*{cause}", refusal(server, path, routes[path] | fields | {"stream": stream}))


@pytest.mark.slow
def test_responses_match_the_schema_and_schemathesis_finds_no_500(server):
    document = ask(server, "/openapi.json")[1]
    statuses = set()

    def check(path, method, status, reply):
        statuses.add((path, status))
        assert status < 500, reply
        responses = document["paths"][path][method.lower()]["responses"]
        shape = responses.get(str(status), responses["default"])["content"]["application/json"]["schema"]
        jsonschema_rs.validate(shape | {"components": document["components"]}, reply)

    rich = {"return_token_ids": True, "prompt_logprobs": 1, "max_tokens": 60}
    forced = {"tools": TOOLS, "tool_choice": TOOLS[1], "logprobs": True, "top_logprobs": 1}
    check(COMPLETIONS, "post", *ask(server, COMPLETIONS, {"prompt": "ab", "echo": True, "logprobs": 1, **rich}))
    check(CHATS, "post", *ask(server, CHATS, {"messages": CHAT, **forced, **rich}))
    assert statuses == {(COMPLETIONS, 200), (CHATS, 200)}

    schema = schemathesis.openapi.from_dict(document)
    valid = {COMPLETIONS: {"prompt": "a"}, CHATS: {"messages": CHAT}, "/tokenize": {"messages": CHAT}}
    valid |= {"/v1/responses": {"input": CHAT, "max_output_tokens": 2}, "/v1/messages/count_tokens": {"messages": CHAT}}
    valid["/v1/messages"] = {"messages": CHAT, "max_tokens": 2}
    for operation in (result.ok() for result in schema.get_all_operations()):
        modes = list(schemathesis.GenerationMode)[: 1 + (operation.path in valid)]

        @seed(0)
        @settings(
            max_examples=6, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=HealthCheck
        )
        @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in modes))
        def fuzz(case):
            headers = {"Authorization": f"Bearer {server.api_key}"}
            response = case.call(base_url=f"http://{server.address('http')}", headers=headers)
            assert response.status_code < 500, response.text
            if "json" in response.headers["content-type"][0]:
                check(case.path, case.method, response.status_code, response.json())
            # A random body is refused for its first fault, so each field also gets a turn in a good one.
            for name, value in case.body.items() if case.path in valid and isinstance(case.body, dict) else ():
                body = valid[case.path] | {name: value, "stream": False, "max_completion_tokens": 2}
                check(case.path, "post", *ask(server, case.path, body))

        fuzz()
    assert {path for path, _ in statuses} == document["paths"].keys()


@pytest.mark.parametrize(
    ("path", "asked"),
    [
        (COMPLETIONS, {"prompt": "abc", "echo": True, "logprobs": 1, "prompt_logprobs": 1, "ignore_eos": True}),
        (CHATS, {"messages": CHAT, "guided_regex": "[a-z]{60}"}),
        (CHATS, {"messages": [*CHAT, {"role": "assistant", "content": "Oh"}], "echo": True, "ignore_eos": True}),
    ],
)
def test_a_client_resumes_a_completion_from_what_it_was_sent(server, path, asked):
    def stream(**more):
        body = asked | {"max_tokens": 24, "stream": True, "return_token_ids": True} | more
        chunks = events(begin(server, path, body).getresponse().read())
        return chunks[0]["system_fingerprint"], [c for chunk in chunks for c in chunk["choices"] if "token_ids" in c]

    def joined(choices):
        text = "".join(choice["delta"]["content"] if path == CHATS else choice["text"] for choice in choices)
        offsets = [offset for choice in choices for offset in (choice["logprobs"] or {}).get("text_offset", ())]
        return text, [token for choice in choices for token in choice["token_ids"]], offsets

    asked = asked | {"allowed_token_ids": tokens_of(server, "abcdefghijklmnopqrstuvwxyz")}
    weights_id, choices = stream()
    text, tokens, offsets = joined(choices)
    resumed = {"seed": choices[0]["seed"], "weights_id": weights_id, "resume_token_ids": tokens[:10]}
    assert joined(stream(**resumed)[1]) == (text[-14:], tokens[10:], offsets[-14:])


def test_what_cannot_be_resumed_is_refused(server):
    resumed = {"resume_token_ids": [1, 2], "max_tokens": 8}
    for path, body, said in [
        ("/v1/responses", {"input": "Hi"}, "400 resume_token_ids is not supported"),
        ("/v1/messages", {"messages": CHAT}, "400 resume_token_ids is not supported"),
        (COMPLETIONS, {"prompt": ["a", "b"]}, "400 resume_token_ids is for one completion"),
        (COMPLETIONS, {"prompt": "a", "n": 2}, "400 With resume_token_ids, n is 2"),
        (COMPLETIONS, {"prompt": "a", "resume_token_ids": [2**70]}, "400 A token id in resume_token_ids"),
        (COMPLETIONS, {"prompt": "a", "weights_id": "other"}, "404 The request needs the weights other"),
    ]:
        assert refusal(server, path, resumed | body).startswith(said)


def test_grpc_takes_the_same_model_names(server):
    with server.client() as client:
        assert client.generate("a", max_tokens=1, model="alias").token_ids
        client.model = "gpt"
        assert client.model_info(model=MODEL).served_model_names == [MODEL, "alias"]
        for call in (client.generate, client.tokenize, client.detokenize, lambda _: client.model_info()):
            with pytest.raises(NotFoundError, match="'gpt' does not exist"):
                call("a" if call == client.tokenize else [1])
