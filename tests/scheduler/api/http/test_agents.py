"""The Responses API, Anthropic's and reasoning, through their SDKs, on a model that follows a script."""

import json
import os
import signal

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.commands import serving
from tests.scheduler.api.http.calls import CHAT, CHATS, ask, begin, named_events, refusal, sdk
from tests.scheduler.api.http.scripted import THOUGHT, save_scripted

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}, "b": {"enum": [2]}}, "required": ["a", "b"]}
SCHEMA["additionalProperties"] = False
ADD, OTHER = {"name": "add", "parameters": SCHEMA}, {"name": "other"}
FLAT = [{"type": "function", **tool} for tool in (ADD, OTHER)]
NESTED = [{"type": "function", "function": tool} for tool in (ADD, OTHER)]
ANTHROPIC = [{"name": "add", "input_schema": SCHEMA}]
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    save_scripted(folder := tmp_path_factory.mktemp("scripted"))
    return folder


@pytest.fixture(scope="module")
def server(scripted):
    flags = "--served-model-name", "m", "--api-key", "k", "--default-chat-template-kwargs", '{"mood": "<calm>"}'
    with serving(scripted, *flags) as server:
        yield server


def claude(server, key="k"):
    http_client = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=f"http://{server.address('http')}", api_key=key, max_retries=0, http_client=http_client
    )


def rendered(server, **body):
    return ask(server, "/detokenize", {"tokens": ask(server, "/tokenize", body)[1]["tokens"]})[1]["prompt"]


def test_a_loop_of_calls_over_responses(server):
    client = sdk(server)
    first = client.responses.create(model="m", input="Add.", instructions="Be brief.", tools=FLAT, store=True)
    Response.model_validate(first.to_dict())
    thought, message, call = first.output
    assert (thought.content[0].text, first.output_text) == ("It wants a sum.", "Adding.")
    assert (call.name, call.arguments, first.status, first.store) == ("add", '{"a": 1, "b": 2}', "completed", False)
    assert (first.usage.output_tokens, first.usage.output_tokens_details.reasoning_tokens) == (13, 5)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
    history = [{"role": "user", "content": "Add."}, *(item.to_dict() for item in (thought, message, call)), result]
    with client.responses.stream(model="m", input=history, tools=FLAT) as stream:
        assert "".join(e.delta for e in stream if e.type == "response.output_text.delta") == "It is three."
        second = stream.get_final_response()
    turn = {"role": "assistant", "content": "Adding.", "reasoning": "It wants a sum."}
    turn["tool_calls"] = [{"id": call.call_id, "function": {"name": "add", "arguments": call.arguments}}]
    chat = [history[0], turn, {"role": "tool", "content": "3", "tool_call_id": call.call_id}]
    assert second.usage.input_tokens == ask(server, "/tokenize", {"messages": chat, "tools": NESTED})[1]["count"]
    assert '"reasoning_content": "It wants a sum."' in rendered(server, messages=chat)


def test_every_event_of_responses_is_in_openais_schema(server):
    body = {"input": "Add.", "tools": FLAT, "stream": True}
    for most, last in ((99, "response.completed"), (9, "response.incomplete")):
        events = named_events(begin(server, RESPONSES, body | {"max_output_tokens": most}).getresponse().read())
        assert [TypeAdapter(ResponseStreamEvent).validate_python(event).type for event in events][-1] == last
    assert events[-1]["response"]["output"][-1] | {"id": 0, "call_id": 0} == {
        "type": "function_call",
        "id": 0,
        "call_id": 0,
        "status": "incomplete",
        "name": "add",
        "arguments": '{"a',
    }


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id cannot be followed: this server stores nothing"),
        (
            {"input": [{"type": "item_reference", "id": "a"}]},
            "input[0] refers to an item, and this server stores nothing",
        ),
        ({"input": [{"role": "user"}]}, "input[0].content is missing"),
        ({"background": True}, "background is not supported"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0].type is 'local_shell'"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0] is of type 'input_file'",
        ),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]},
            "input[0].content[0] is an image",
        ),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema is missing"),
        ({"tools": FLAT, "tool_choice": {"type": "allowed_tools", "tools": [{"name": "no"}]}}, "The allowed tool 'no'"),
    ],
)
def test_what_responses_lacks_is_refused_by_name(server, fields, said):
    assert refusal(server, RESPONSES, {"input": "Hi", **fields}).startswith(f"400 {said}")


def test_no_response_is_stored(server):
    with pytest.raises(openai.NotFoundError, match="stores nothing"):
        sdk(server).responses.retrieve("resp_1")


def test_a_loop_of_calls_over_anthropics_api(server):
    client, options = claude(server).messages, {"model": "m", "tools": ANTHROPIC, "system": "Be brief."}
    first = client.create(messages=CHAT, max_tokens=99, **options)
    anthropic.types.Message.model_validate(first.to_dict())
    thought, text, call = first.content
    assert (thought.thinking, text.text, call.input) == ("It wants a sum.", "Adding.", {"a": 1, "b": 2})
    with client.stream(messages=CHAT, max_tokens=99, **options) as stream:
        again = stream.get_final_message()
    assert (again.content[2].input, again.stop_reason, first.stop_reason) == (call.input, "tool_use", "tool_use")
    counted = client.count_tokens(messages=CHAT, **options).input_tokens
    assert again.usage.input_tokens + again.usage.cache_read_input_tokens == counted > again.usage.input_tokens
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "3"}]}
    history = [*CHAT, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    last = client.create(messages=history, max_tokens=99, stop_sequences=["ree"], **options)
    assert (last.content[0].text, last.stop_reason, last.stop_sequence) == ("It is th", "stop_sequence", "ree")


def test_anthropics_api_takes_the_settings_that_vllm_adds(server):
    options = {"model": "m", "max_tokens": 150, "messages": CHAT, "tools": ANTHROPIC}
    assert claude(server).messages.create(**options).usage.output_tokens < 150
    assert claude(server).messages.create(**options, extra_body={"min_tokens": 150}).usage.output_tokens == 150


def test_anthropics_errors_have_its_shape(server):
    for key, fields, status, kind in (
        ("wrong", {}, 401, "authentication_error"),
        ("k", {"model": "other"}, 404, "not_found_error"),
        ("k", {"max_tokens": 0}, 400, "invalid_request_error"),
        ("k", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "invalid_request_error"),
    ):
        with pytest.raises(anthropic.APIStatusError) as raised:
            claude(server, key).messages.create(**{"model": "m", "max_tokens": 5, "messages": CHAT} | fields)
        assert (raised.value.status_code, raised.value.body["type"], raised.value.body["error"]["type"]) == (
            status,
            "error",
            kind,
        )


def test_a_grammar_starts_after_the_thought_and_no_effort_means_none(server):
    client, wanted = sdk(server), {"format": {"type": "json_schema", "name": "sum", "schema": SCHEMA}}
    for effort, kinds in (("high", ["reasoning", "message"]), ("none", ["message"])):
        reply = client.responses.create(model="m", input="Add.", text=wanted, reasoning={"effort": effort})
        assert ([item.type for item in reply.output], json.loads(reply.output_text)) == (kinds, {"a": 1, "b": 2})
    reply = client.responses.create(
        model="m", input="Add.", tools=FLAT, tool_choice={"type": "function", "name": "add"}
    )
    assert [(item.type, getattr(item, "name", "")) for item in reply.output] == [
        ("reasoning", ""),
        ("function_call", "add"),
    ]
    silent = claude(server).messages.create(model="m", messages=CHAT, max_tokens=1, thinking={"type": "disabled"})
    assert silent.content[0].text == "Adding."


def test_a_request_overrides_the_default_variables_of_the_template(server):
    assert "<calm>" in rendered(server, messages=CHAT)
    assert "<calm>" not in rendered(server, messages=CHAT, chat_template_kwargs={"mood": ""})


def test_allowed_tools(server):
    def called(mode, tool):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool]}}
        reply = sdk(server).chat.completions.create(
            model="m", messages=CHAT, tools=NESTED, tool_choice=choice, parallel_tool_calls=False
        )
        return [call.function.name for call in reply.choices[0].message.tool_calls or ()]

    assert [called(mode, tool) for mode in ("auto", "required") for tool in NESTED] == [["add"], [], ["add"], ["other"]]


@pytest.mark.parametrize("constraint", [{"tools": NESTED}, {"json_schema": SCHEMA}])
def test_a_stream_resumes_anywhere_in_its_thought_or_its_call(server, constraint):
    options = {"separate_reasoning": True, "stream_tool_calls": True, "seed": 1, **constraint}

    def told(*replies):
        calls = "".join(call.name + call.arguments for reply in replies for call in reply.tool_calls)
        return "".join(reply.reasoning for reply in replies), "".join(reply.text for reply in replies), calls

    with server.client() as client:
        whole = client.generate(CHAT, **options)
        assert whole.reasoning == "It wants a sum." and '{"a": 1, "b": 2}' in "".join(told(whole))
        for count in range(1, len(whole.token_ids)):
            before = client.generate(CHAT, max_tokens=count, **options)
            rest = client.generate(CHAT, resume_token_ids=whole.token_ids[:count], **options)
            assert rest.token_ids == whole.token_ids[count:]
            assert all(map(str.endswith, told(whole), told(rest)))
            assert told(before, rest)[::2] == told(whole)[::2]


def test_with_the_flag_chat_streams_thought_and_arguments_apart_through_a_kill(deployment, scripted):
    server = deployment.serve(scripted, "--reasoning-parser", "qwen3", "--served-model-name", "m", "--no-speculation")
    server.wait_serving()
    worker, client = server.worker(0), sdk(server)
    with client.chat.completions.stream(model="m", messages=CHAT, tools=NESTED) as stream:
        for index, _ in enumerate(stream):
            if index == 1:
                os.kill(worker, signal.SIGKILL)
        choice = stream.get_final_completion().choices[0]
    assert (choice.message.reasoning, choice.message.reasoning_content) == ("It wants a sum.",) * 2
    assert (choice.message.content, choice.message.tool_calls[0].function.arguments) == ("Adding.", '{"a": 1, "b": 2}')
    server.wait_serving(epoch=2)
    hidden = ask(server, CHATS, {"messages": CHAT, "include_reasoning": False, "guided_choice": ["a"]})[1]
    assert (hidden["choices"][0]["message"]["content"], hidden["choices"][0]["message"]["reasoning"]) == ("a", None)
    assert hidden["usage"]["completion_tokens"] == len(THOUGHT) + 2
