"""The tools and the history that a model is shown of a request to /v1/responses or /v1/messages."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx.errors import InvalidRequestError
from phalanx.scheduler.api.http.anthropic.request import CountRequest
from phalanx.scheduler.api.http.responses.request import ResponsesRequest
from phalanx.scheduler.api.http.responses.tools import input_of
from phalanx.scheduler.api.http.responses.truncation import shorten
from phalanx.scheduler.text.conversation import Conversation, Message

HI = [{"role": "user", "content": "Hi"}]
TEAM = {"type": "namespace", "name": "team", "description": "Agents.", "tools": [{"name": "wait"}, {"name": "end"}]}


def responses(**fields):
    return ResponsesRequest.model_validate({"input": "Hi", **fields}).prompts()[0]


def anthropic(*later, **fields):
    return CountRequest.model_validate({"messages": [*HI, *later], **fields}).prompts()[0]


def names(tools):
    return [tool.name for tool in tools]


def test_a_namespace_is_described_once_and_history_has_the_names_that_are_offered():
    calls = [
        {"type": "function_call", "namespace": "team", "name": "wait", "arguments": "{}"},
        {"type": "web_search_call", "action": {"type": "search"}},
        {"type": "custom_tool_call", "name": "patch", "input": 'a"\n'},
    ]
    chat = responses(tools=[{"name": "wait"}, TEAM, {"type": "file_search"}], input=[*HI, *calls])
    described = {tool.name: tool.description for tool in chat.tools}
    assert described == {"wait": "", "team.wait": "The team tools: Agents.", "team.end": ""}
    made = [(call.name, json.loads(call.arguments)) for call in chat.messages[1].tool_calls]
    assert made == [("team.wait", {}), ("patch", {"input": 'a"\n'})]


@pytest.mark.parametrize(
    ("choice", "callable_"),
    [
        ({"type": "function", "name": "wait"}, ["wait"]),
        ({"type": "function", "name": "wait", "namespace": "team"}, ["team.wait"]),
        ({"type": "function", "name": "end"}, ["team.end"]),
        ({"type": "allowed_tools", "tools": [{"type": "namespace", "name": "team"}]}, ["team.wait", "team.end"]),
        ({"type": "allowed_tools", "tools": [{"type": "web_search"}, {"name": "wait"}]}, ["wait"]),
        ({"type": "allowed_tools", "tools": [{"type": "web_search"}]}, []),
    ],
)
def test_a_choice_reaches_into_a_namespace(choice, callable_):
    assert names(responses(tools=[{"name": "wait"}, TEAM], tool_choice=choice).callable_tools) == callable_


def test_a_tool_that_items_add_twice_is_offered_once():
    added = {"type": "additional_tools", "role": "developer", "tools": [TEAM]}
    assert names(responses(tools=[TEAM], input=[added, added, *HI]).tools) == ["team.wait", "team.end"]


def test_the_functions_of_namespaces_count_towards_the_limit():
    with pytest.raises(InvalidRequestError, match="The number of tools is 1200"):
        responses(tools=[TEAM | {"name": f"n{number}"} for number in range(600)])


def test_a_custom_tools_regex_is_enforced():
    wanted = {"type": "grammar", "syntax": "regex", "definition": "a|b"}
    (tool,) = responses(tools=[{"type": "custom", "name": "pick", "format": wanted}]).tools
    assert (tool.strict, tool.parameters["properties"]["input"]["pattern"]) == (True, "^(?:a|b)$")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"input": "a\\nb", "why": 1}', "a\nb"),
        ('{"input": "a\nb"}', "a\nb"),
        ('{"patch": "a"}', "a"),
        ('{"input": "cut sh', "cut sh"),
        ("", ""),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ("{oops}", "{oops}"),
    ],
)
def test_a_custom_tools_input_is_whatever_the_model_wrote_for_it(arguments, text):
    assert input_of(arguments) == text


def test_deferred_tools_are_offered_as_the_conversation_loads_them():
    tools = [{"name": "a", "defer_loading": True}, {"name": "b"}]

    def changed(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": {"type": "tool_reference", **tool}}]}

    assert names(anthropic(tools=tools).tools) == ["b"]
    assert names(anthropic(tools=[*tools, {"type": "tool_search_tool_bm25", "name": "s"}]).tools) == ["a", "b"]
    assert names(anthropic(tools=tools, tool_choice={"type": "tool", "name": "a"}).callable_tools) == ["a"]
    defined = changed("addition", type="tool_definition", definition={"name": "c"})
    chat = anthropic(changed("addition", name="a"), changed("removal", name="b"), defined, tools=tools)
    assert (names(chat.tools), len(chat.messages)) == (["a", "c"], 1)


def test_what_anthropics_own_search_left_in_a_conversation_is_passed_over():
    use = {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "a"}}
    result = {"type": "web_search_tool_result", "content": [{"type": "web_search_result", "encrypted_content": "x"}]}
    turn = {"role": "assistant", "content": [use, result, {"type": "text", "text": "Found."}]}
    assert [message.content for message in anthropic(turn, *HI).messages] == ["Hi", "Found.", "Hi"]


def test_only_an_opening_billing_line_is_dropped():
    line = "x-anthropic-billing-header: cc_version=1;"
    assert anthropic(system=f"{line}\nBe brief.").messages[0].content == "Be brief."
    assert anthropic(system=line).messages[0].role == "user"
    assert anthropic(system=f"Explain this:\n{line}").messages[0].content.endswith(line)


def size(chat):
    return sum(len(message.content) + 1 for message in chat.messages)


def shortened(messages, context, max_tokens=None):
    tried = []

    async def fits(chat, most):
        tried.append(size(chat))
        return tried[-1] <= most

    return asyncio.run(shorten(Conversation(messages), context, max_tokens, fits)), tried


def test_the_task_and_the_newest_calls_outlast_older_calls():
    loop = [Message(role, f"{step}" * 9) for step in range(10) for role in ("assistant", "tool")]
    opening = [Message("system", "s"), Message("user", "old"), Message("assistant", "old"), Message("user", "task")]
    assert shortened([*opening, *loop], 80, 10)[0].messages == [opening[0], opening[3], *loop[-6:]]


def test_text_is_cut_only_when_whole_items_are_not_enough_and_never_in_the_instructions():
    chat, _ = shortened([Message("system", "s" * 50), Message("user", "a" * 99 + "end")], 100, 9)
    assert [message.content for message in chat.messages] == ["s" * 50, "a" * 36 + "end"]


def test_the_work_follows_the_context_and_not_the_request():
    chat, tried = shortened([Message(role, "a" * 99) for role in ["user", "assistant"] * 30_000 + ["user"]], 10_000)
    assert (size(chat), len(tried) < 20, max(tried) < 20_000) == (7_500, True, True)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=4), min_size=1, max_size=5), st.integers(40, 200))
def test_a_shortened_conversation_fits_and_has_every_result_with_its_call(exchanges, context):
    """An exchange is a user's message and the assistant's turns, each with its number of results."""
    roles = ["system"]
    for turns in exchanges:
        roles += ["user", *(role for results in turns for role in ["assistant", *["tool"] * results])]
    messages = [Message(role, f"{index:04}") for index, role in enumerate(roles)]
    chat, _ = shortened(messages, context)
    kept = [int(message.content) for message in chat.messages]
    assert size(chat) < context and kept == sorted(kept)
    assert (kept[0], roles[kept[1]], kept[-1]) == (0, "user", len(roles) - 1)
    assert all((index in kept) == (index - 1 in kept) for index, role in enumerate(roles) if role == "tool")
