"""Small requests in the shapes that coding agents send. tests/serving/test_coding_agents.py runs the agents."""

import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.scheduler.api.http.calls import CHAT, CHATS, COMPLETIONS, ask, begin, named_events
from tests.scheduler.api.http.scripted import ANSWER, THOUGHT, calling, save_scripted

RESPONSES, MESSAGES, CONTEXT = "/v1/responses", "/v1/messages", 16_384
PATCH = '*** Add "a"\n+b\n'
SCRIPTS = [
    ["<answer>", *ANSWER, "<end>"],
    ["<ponder>", *THOUGHT, *ANSWER, "<end>"],
    ["<wait>", *calling("team.wait", {"id": 7})],
    ["<patch>", *calling("patch", {"input": PATCH})],
    ["<search>", *calling("tool_search", {"query": "wait"})],
    ["<last>", *calling("t149", {})],
    [
        "<weather>",
        "<tool_call>",
        '\n{"name": "weather", "arguments": {"unit": "',
        "kelvin",
        '"}}\n',
        "</tool_call>",
        "<end>",
    ],
]
TEMPLATE = (
    "{% for m in messages %}{{ m | tojson }}{% endfor %}{{ tools | tojson }}{# <tool_call> </think> #}"
    "{{ (cue or '<answer>') if add_generation_prompt }}"
)
NUMBER = {"type": "object", "properties": {"id": {"type": "integer"}}}
UNIT = {
    "type": "object",
    "properties": {"unit": {"enum": ["celsius"]}},
    "required": ["unit"],
    "additionalProperties": False,
}
WAIT = {"type": "function", "name": "wait", "description": "Waits.", "parameters": NUMBER, "strict": False}
TEAM = {"type": "namespace", "name": "team", "description": "Other agents.", "tools": [WAIT]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
CODEX_TOOLS = [WAIT, TEAM, {"type": "custom", "name": "patch", "format": GRAMMAR}, {"type": "web_search"}]
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}


@pytest.fixture(scope="module")
def server(shards, tmp_path_factory):
    save_scripted(folder := tmp_path_factory.mktemp("scripted"), SCRIPTS, TEMPLATE)
    with shards.serving(folder, 1, "--max-model-len", CONTEXT) as server:
        yield server


def cued(cue):
    return {"chat_template_kwargs": {"cue": f"<{cue}>"}}


def served(server, path, **body):
    status, reply = ask(server, path, body)
    assert status == 200, reply
    return reply


def codex(server, cue, **fields):
    """The items of a stream, which Codex reads from the events that end them."""
    body = {
        "input": CHAT,
        "tools": CODEX_TOOLS,
        "tool_choice": "auto",
        "reasoning": {"summary": "auto"},
        "stream": True,
    }
    body |= {"include": ["reasoning.encrypted_content"], "store": False, "client_metadata": {"turn_id": "1"}}
    events = named_events(begin(server, RESPONSES, body | cued(cue) | fields).getresponse().read())
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    return items, events


def test_a_call_in_a_namespace_comes_back_with_its_namespace(server):
    (call,), events = codex(server, "wait")
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "team", "wait")
    assert json.loads(call["arguments"]) == {"id": 7}
    assert [tool["type"] for tool in events[-1]["response"]["tools"]] == ["function", "namespace", "custom"]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Done."}
    (message,), _ = codex(server, "answer", input=[*CHAT, call, result])
    assert message["content"][0]["text"] == "It is three."


def test_a_custom_tool_gets_its_input_as_plain_text(server):
    (call,), events = codex(server, "patch")
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "patch", PATCH)
    assert [event["delta"] for event in events if "delta" in event] == [PATCH]
    whole = served(server, RESPONSES, input="Hi", tools=CODEX_TOOLS, max_output_tokens=1, **cued("patch"))
    assert (Response.model_validate(whole).status, whole["output"][0]["input"]) == ("incomplete", PATCH)


def test_the_tools_that_a_callers_search_finds_can_be_called(server):
    (call,), _ = codex(server, "search", tools=[SEARCH])
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"query": "wait"})
    found = {"type": "tool_search_output", "execution": "client", "call_id": call["call_id"], "tools": [TEAM]}
    assert codex(server, "wait", tools=[SEARCH])[0][0]["type"] == "message"
    assert codex(server, "wait", tools=[SEARCH], input=[*CHAT, call, found])[0][0]["namespace"] == "team"


def test_150_tools_are_served_over_every_api(server):
    names, body = [f"t{number}" for number in range(150)], {"max_tokens": 9, **cued("last")}
    flat = [{"type": "function", "name": name} for name in names]
    assert served(server, RESPONSES, input=CHAT, tools=flat, **body)["output"][0]["name"] == "t149"
    reply = served(server, MESSAGES, messages=CHAT, tools=[{"name": name} for name in names], **body)
    assert reply["content"][0]["name"] == "t149"
    # opencode's shape.
    nested = [{"type": "function", "function": {"name": name}} for name in names]
    reply = served(server, CHATS, messages=CHAT * 2, tools=nested, tool_choice="auto", **body | {"max_tokens": 32_000})
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "t149"


def claude_code(server, version, messages=CHAT, **fields):
    system = [
        {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.{version}; cc_entrypoint=cli;"},
        {"type": "text", "text": "Help with code. " * 40, "cache_control": {"type": "ephemeral"}},
    ]
    body = {"max_tokens": 32_000, "thinking": {"type": "adaptive", "display": "omitted"}, "metadata": {"user_id": "u"}}
    body |= {"output_config": {"effort": "high"}, "context_management": {"edits": []}}
    messages = [*messages, {"role": "system", "content": [{"type": "text", "text": "The folder is empty."}]}]
    return served(server, f"{MESSAGES}?beta=true", system=system, messages=messages, **body | fields)


def test_claude_codes_billing_line_does_not_spoil_the_prefix(server):
    claude_code(server, "358.81b")
    assert claude_code(server, "358.a20")["usage"]["input_tokens"] <= 16


def test_a_deferred_tool_can_be_called_once_a_reference_names_it(server):
    tools = [{"name": "find"}, {"name": "t149", "defer_loading": True}, WEB_SEARCH]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "t149"}]}
    use = {"type": "tool_use", "id": "1", "name": "find", "input": {}}
    history = [*CHAT, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert claude_code(server, 0, tools=tools, **cued("last"))["stop_reason"] == "end_turn"
    assert claude_code(server, 0, history, tools=tools, **cued("last"))["content"][0]["name"] == "t149"


def test_budget_tokens_closes_the_thought(server):
    def reply(budget):
        thinking = {"type": "enabled", "budget_tokens": budget}
        content = served(server, MESSAGES, messages=CHAT, max_tokens=99, thinking=thinking, **cued("ponder"))["content"]
        return content[0]["thinking"], content[1]["text"]

    assert reply(50) == ("It wants a sum.", "It is three.")
    assert reply(1) == ("It wants", "It is three.")


@pytest.mark.parametrize(("strict", "unit"), [(False, "kelvin"), (True, "celsius")])
def test_a_strict_tools_arguments_match_its_schema(server, strict, unit):
    tool, body = {"name": "weather", "strict": strict}, {"max_tokens": 99, "temperature": 0, **cued("weather")}
    reply = served(server, RESPONSES, input=CHAT, tools=[tool | {"parameters": UNIT}], **body)
    assert json.loads(reply["output"][0]["arguments"]) == {"unit": unit}
    reply = served(server, MESSAGES, messages=CHAT, tools=[tool | {"input_schema": UNIT}], **body)
    assert reply["content"][0]["input"] == {"unit": unit}


def test_truncation_keeps_a_prompt_that_fits_and_otherwise_drops_whole_old_items(server):
    def tokens(items, **fields):
        body = {"input": items, "instructions": "Be brief.", "max_output_tokens": CONTEXT, **fields}
        reply = served(server, RESPONSES, **body)
        assert reply["output"][0]["content"][0]["text"] == "It is three."
        return reply["usage"]["input_tokens"]

    old, recent = (
        [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in ("a" * CONTEXT, "b")
    )
    assert tokens([*recent, *CHAT], truncation="auto") == tokens([*recent, *CHAT])
    assert tokens([*old, *recent, *CHAT], truncation="auto") == tokens([*recent, *CHAT])
    assert CONTEXT * 0.72 < tokens(old[:1], truncation="auto") <= CONTEXT * 0.75
    status, reply = ask(server, RESPONSES, {"input": "Hi", "instructions": "a" * CONTEXT, "truncation": "auto"})
    assert (status, "context_length_exceeded" in reply["error"]["message"]) == (400, True)


def test_an_overflow_has_the_words_that_anthropics_clients_look_for(server):
    _, reply = ask(server, MESSAGES, {"messages": [{"role": "user", "content": "a" * CONTEXT}], "max_tokens": 1})
    assert reply["error"]["message"].startswith("prompt is too long")


BODIES = {
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": CHAT, "max_tokens": 5},
    CHATS: {"messages": CHAT},
    COMPLETIONS: {"prompt": "Hi"},
    "/detokenize": {},
}
LONG = [{"role": "user", "content": "a" * CONTEXT}]
BAD_SCHEMA = {"type": "json_schema", "schema": {"type": "sphere"}}
LONG_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": " " * (2**20 + 1)}}]}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (RESPONSES, {"temperature": -1}, "temperature"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
        (RESPONSES, {"input": LONG}, "input"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]"),
        (RESPONSES, {"input": [{"type": "function_call", **LONG_CALL["tool_calls"][0]["function"]}]}, "input"),
        (RESPONSES, {"text": {"format": BAD_SCHEMA}}, "text.format"),
        (RESPONSES, {"tools": [WAIT, WAIT]}, "tools"),
        (RESPONSES, {"tools": [TEAM | {"tools": [{"type": "function"}]}]}, "tools[0].tools[0].name"),
        (RESPONSES, {"tools": [WAIT | {"type": "funtcion"}]}, "tools[0].type"),
        (RESPONSES, {"tools": [WAIT], "tool_choice": {"type": "function", "name": "no"}}, "tool_choice"),
        (RESPONSES, {"tools": CODEX_TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        (MESSAGES, {"max_tokens": 0}, "max_tokens"),
        (MESSAGES, {"messages": LONG}, "messages"),
        (MESSAGES, {"stop_sequences": [""]}, "stop_sequences"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens"),
        (MESSAGES, {"output_config": {"format": BAD_SCHEMA}}, "output_config.format"),
        (MESSAGES, {"tools": [WEB_SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        (MESSAGES, {"tools": [WEB_SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        (CHATS, {"top_p": 2}, "top_p"),
        (CHATS, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHATS, {"logprobs": True, "top_logprobs": 9999}, "top_logprobs"),
        (CHATS, {"messages": LONG}, "messages"),
        (CHATS, {"messages": [{"role": "", "content": "a"}]}, "messages[0].role"),
        (CHATS, {"messages": [*CHAT, LONG_CALL]}, "messages[1].tool_calls[0].function.arguments"),
        (CHATS, {"guided_regex": "("}, "guided_regex"),
        (CHATS, {"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs"),
        (COMPLETIONS, {"prompt": [10**6]}, "prompt"),
        (COMPLETIONS, {"logit_bias": {"1000000": 1}}, "logit_bias"),
        (COMPLETIONS, {"n": 0}, "n"),
        ("/detokenize", {"tokens": [10**6]}, "tokens"),
    ],
)
def test_a_refusal_names_the_callers_own_field(server, path, fields, param):
    status, reply = ask(server, path, BODIES[path] | fields)
    assert (status, reply["error"]["param"]) == (400, param), reply
