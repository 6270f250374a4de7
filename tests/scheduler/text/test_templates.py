"""Conversations through templates that each lack something, as published ones do."""

import re

import pytest
from transformers import AutoTokenizer

from phalanx.errors import InvalidRequestError
from phalanx.scheduler.text.conversation import Conversation, Message, Tool, ToolCall
from phalanx.scheduler.text.tokenizer import Tokenizer

LINE = "{{ m.role }}:{{ m.content }};"
CALLS = "{% for c in m.tool_calls %}call {{ c.id }} {{ c.function.arguments | tojson }};{% endfor %}"


def each(body, condition="true"):
    return "{% for m in messages if " + condition + " %}" + body + "{% endfor %}"


def refusing(condition):
    return each("{{ raise_exception('Not that.') }}", condition)


ANY_ROLE = each(LINE)
THREE_ROLES = each(LINE, "m.role in ('system', 'user', 'assistant')")
WITH_CALLS = each("{% if m.content %}" + LINE + "{% endif %}" + CALLS + "{{ m.tool_call_id }}")
CALLS_OR_TEXT = each("{% if m.tool_calls %}" + CALLS + "{% else %}" + LINE + "{% endif %}")
ALTERNATING = each(
    "{{ raise_exception('Alternate.') if (m.role == 'user') != loop.index is odd }}", "m.role != 'system'"
)
FIRST_SYSTEM = each("{{ raise_exception('Too late.') if m.role == 'system' and not loop.first }}")
ASK = Message("user", "Rain?")


def history(arguments='{"city": "Oslo"}', remark="", call_id="c"):
    call = ToolCall(call_id, "look", arguments)
    return [ASK, Message("assistant", remark, [call]), Message("tool", "wet", tool_call_id=call_id)]


def as_text(arguments='{"city": "Oslo"}'):
    return f'user:Rain?;assistant:{{"name": "look", "arguments": {arguments}}};user:Result of look: wet;'


@pytest.fixture(scope="module")
def render(tiny):
    pretrained = AutoTokenizer.from_pretrained(tiny)

    def render(template, messages, tools=()):
        pretrained.chat_template = template
        return Tokenizer(pretrained).render(Conversation(messages, tools))

    return render


RULES = [Message("system", "A"), Message("developer", "B"), ASK]


@pytest.mark.parametrize(
    ("template", "messages", "prompt"),
    [
        (THREE_ROLES, RULES, "system:A;system:B;user:Rain?;"),
        (ANY_ROLE, RULES, "system:A;system:B;user:Rain?;"),
        (each(LINE, "m.role in ('system', 'developer', 'user')"), RULES, "system:A;developer:B;user:Rain?;"),
        (each("{% if loop.first or m.role != 'system' %}" + LINE + "{% endif %}"), RULES, "system:A\n\nB;user:Rain?;"),
        (each(LINE, "m.role != 'system'"), RULES, "user:A\n\nB\n\nRain?;"),
        (refusing("m.content == 'B'") + ANY_ROLE, RULES, "system:A\n\nB;user:Rain?;"),
        (ANY_ROLE, [Message("critic", "No.")], "critic:No.;"),
        (WITH_CALLS, history(), 'user:Rain?;call c {"city": "Oslo"};tool:wet;c'),
        (WITH_CALLS, history('{"city": "Os'), r'user:Rain?;call c "{\"city\": \"Os";tool:wet;c'),
        (WITH_CALLS, history("[1]"), 'user:Rain?;call c "[1]";tool:wet;c'),
        (CALLS_OR_TEXT, history(remark="Hm."), 'user:Rain?;assistant:Hm.;call c {"city": "Oslo"};tool:wet;'),
        (ANY_ROLE, history(), as_text()),
        (THREE_ROLES, history('{"city": "Os'), as_text('{"city": "Os')),
        (each(LINE + CALLS, "m.role != 'tool'"), history(), as_text()),
        (refusing("m.role == 'tool'") + WITH_CALLS, history(), as_text()),
    ],
    ids=range(15),
)
def test_the_model_sees_all_that_was_sent(render, template, messages, prompt):
    assert render(template, messages) == prompt


@pytest.mark.parametrize(
    ("template", "roles", "prompt"),
    [
        (ANY_ROLE, "uusu", "user:0;user:1;system:2;user:3;"),
        (ALTERNATING + ANY_ROLE, "suuaau", "system:0;user:1\n\n2;assistant:3\n\n4;user:5;"),
        (ALTERNATING + ANY_ROLE, "sau", "system:0;user:;assistant:1;user:2;"),
        (FIRST_SYSTEM + ANY_ROLE, "sus", "system:0;user:1\n\n2;"),
        (FIRST_SYSTEM + ALTERNATING + ANY_ROLE, "suuasu", "system:0;user:1\n\n2;assistant:3;user:4\n\n5;"),
        (each(LINE, "m.role != 'system'"), "suasu", "user:0\n\n1;assistant:2;user:3\n\n4;"),
        (refusing("m.role == 'system'") + ALTERNATING + ANY_ROLE, "suuas", "user:0\n\n1\n\n2;assistant:3;user:4;"),
    ],
    ids=range(7),
)
def test_turns_are_merged_where_they_stand_and_only_if_the_template_insists(render, template, roles, prompt):
    names = {"u": "user", "s": "system", "a": "assistant"}
    assert render(template, [Message(names[role], str(n)) for n, role in enumerate(roles)]) == prompt


@pytest.mark.parametrize(
    ("sign", "call"),
    [
        ("<tool_call>", '<tool_call>\n{"name": "look", "arguments": {"city": "Oslo"}}\n</tool_call>'),
        ("[TOOL_CALLS]", '[TOOL_CALLS][{"name": "look", "arguments": {"city": "Oslo"}}]'),
        ("[TOOL_CALLS] [ARGS]", '[TOOL_CALLS]look[ARGS]{"city": "Oslo"}'),
        ("ipython", '{"name": "look", "parameters": {"city": "Oslo"}}'),
        (
            "<parameter=",
            "<tool_call>\n<function=look>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
        ),
        ("<TOOLCALL>", '<TOOLCALL>[{"name": "look", "arguments": {"city": "Oslo"}}]</TOOLCALL>'),
        ("<|tool_list_start|>", '<|tool_call_start|>[look(city="Oslo")]<|tool_call_end|>'),
    ],
    ids=["hermes", "mistral", "mistral-args", "llama", "xml", "nemotron", "lfm2"],
)
def test_calls_that_have_no_place_are_written_in_the_models_format(render, sign, call):
    shown, sign = f"user:Rain?;assistant:{call};", "{# " + sign + " #}"
    assert render(sign + ANY_ROLE, history()) == f"{shown}tool:wet;"
    assert render(sign + ALTERNATING + ANY_ROLE, history()) == f"{shown}user:Result of look: wet;"


def test_tools_are_listed_only_if_the_template_does_not(render):
    tools = [Tool("look", "Weather.")]
    listed = 'user:You can call these tools:\n{"name": "look", "description": "Weather."}\n\nRain?;'
    assert render(ANY_ROLE, [ASK], tools) == listed
    assert render("{{ tools[0].function.description }}" + ANY_ROLE, [ASK], tools) == "Weather.user:Rain?;"


def test_ids_fit_a_template_that_wants_nine_characters(render):
    template = refusing("m.role == 'tool' and m.tool_call_id | length != 9") + WITH_CALLS
    messages = [*history(call_id="call_" + "a" * 24), *history(call_id="call_" + "a" * 23 + "b")]
    pairs = re.findall(r"call (\w{9}) .*?tool:wet;(\w{9})", render(template, messages))
    assert [call == result for call, result in pairs] == [True, True]
    assert pairs[0] != pairs[1]


@pytest.mark.parametrize(
    ("template", "role", "reason"),
    [
        (THREE_ROLES, "critic", "would leave out a message with the role 'critic'"),
        (refusing("m.role == 'critic'"), "critic", "refuses the messages: Not that"),
        (ANY_ROLE, "c" * 65, "1 to 64 characters"),
    ],
)
def test_a_role_that_cannot_be_shown_is_refused(render, template, role, reason):
    # The same words elsewhere in the prompt must not pass for it.
    with pytest.raises(InvalidRequestError, match=reason):
        render(template, [ASK, Message(role, ASK.content)])
