"""gpt-oss's prompts against those of OpenAI's Harmony library."""

import datetime
import random

import openai_harmony as harmony
import pytest
from transformers import PreTrainedTokenizerFast

from phalanx.errors import InvalidRequestError
from phalanx.scheduler.text.conversation import Conversation, Message, Tool, ToolCall
from phalanx.scheduler.text.tokenizer import Tokenizer
from tests.scheduler.text.published import LOCAL, harmony_encoding

# Phalanx takes only the system message from the template, so this one writes little else.
STAND_IN = (
    "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\nKnowledge cutoff: 2024-06\n"
    "Current date: {{ strftime_now('%Y-%m-%d') }}\n\nReasoning: {{ reasoning_effort or 'medium' }}\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message."
    "{{ \"\\nCalls to these tools must go to the commentary channel: 'functions'.\" if tools }}<|end|>"
    "{# <|start|>developer<|message|> <|channel|>analysis #}"
    "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}"
)
ASK = Message("user", "Rain?")
LOOK = Tool("look", "Weather.\nBy city.", {"type": "object", "properties": {"city": {"type": "string"}}})
OSLO, ROME = ToolCall("a", "look", '{"city":"Oslo"}'), ToolCall("b", "now", "{broken")


@pytest.fixture(
    scope="module",
    params=[None, *(path for path in LOCAL if path.name.startswith("openai."))],
    ids=lambda path: path.stem if path else "stand-in",
)
def tokenizer(request, tiny):
    template = request.param.read_text() if request.param else STAND_IN
    return Tokenizer(PreTrainedTokenizerFast.from_pretrained(tiny, chat_template=template))


def said(role, content, channel=None):
    message = harmony.Message.from_role_and_content(harmony.Role(role), content)
    return message.with_channel(channel) if channel else message


def instructed(text=None, tools=()):
    content = harmony.DeveloperContent(instructions=text)
    described = [harmony.ToolDescription.new(tool.name, tool.description, tool.parameters or None) for tool in tools]
    return said("developer", content.with_function_tools(described) if tools else content)


def called(call, result):
    name = f"functions.{call.name}"
    answer = harmony.Message.from_author_and_content(harmony.Author.new(harmony.Role.TOOL, name), result)
    return [
        said("assistant", call.arguments, "commentary").with_recipient(name).with_content_type("json"),
        answer.with_channel("commentary").with_recipient("assistant"),
    ]


def assert_same(tokenizer, chat, theirs, effort="Medium"):
    encoding, ours = harmony_encoding(), tokenizer.render(chat)
    # Taken from our prompt, in case midnight comes between the two.
    date = datetime.date.fromisoformat(ours.partition("Current date: ")[2][:10])
    system = harmony.SystemContent(conversation_start_date=str(date), reasoning_effort=harmony.ReasoningEffort(effort))
    messages = harmony.Conversation.from_messages([said("system", system), *theirs])
    expected = encoding.render_conversation_for_completion(messages, harmony.Role.ASSISTANT)
    assert ours == encoding.decode(expected)
    assert encoding.encode(ours, allowed_special="all") == expected


def test_system_and_developer_messages_are_instructions_wherever_they_are(tokenizer):
    turns = [Message("system", "A"), Message("developer", "B"), ASK, Message("developer", "C"), ASK]
    theirs = [instructed("A\n\nB"), said("user", "Rain?"), instructed("C"), said("user", "Rain?")]
    assert_same(tokenizer, Conversation(turns, template_variables={"reasoning_effort": "high"}), theirs, "High")
    assert_same(tokenizer, Conversation([ASK]), [said("user", "Rain?")])


def test_tool_history(tokenizer):
    tools, results = [LOOK, Tool("now")], {"b": "noon", "a": '{"sky": "wet"}\n'}
    turns = [ASK, Message("assistant", "Looking.", [OSLO, ROME], reasoning="Hm.")]
    turns += [Message("tool", result, tool_call_id=call_id) for call_id, result in results.items()]
    start, thought = [instructed(tools=tools), said("user", "Rain?")], said("assistant", "Hm.", "analysis")
    work = [said("assistant", "Looking.", "commentary"), *called(OSLO, results["a"]), *called(ROME, results["b"])]
    assert_same(tokenizer, Conversation(turns, tools), [*start, thought, *work])
    # The next task uses an id again.
    turns += [Message("assistant", "Yes.", reasoning="So."), ASK, Message("assistant", "", [OSLO], reasoning="Hm.")]
    turns.append(Message("tool", "dry", tool_call_id="a"))
    later = [said("assistant", "Yes.", "final"), said("user", "Rain?"), thought, *called(OSLO, "dry")]
    assert_same(tokenizer, Conversation(turns, tools), [*start, *work, *later])


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    schema = rng.choice(
        [{"type": name} for name in ("string", "integer", "number", "boolean", "null", "array", "object")]
        + [{"type": ["integer", "null"]}, {"type": "string", "enum": ["é", 1, 'b"']}, {"$ref": "#/x"}, {}]
    )
    if depth and rng.random() < 0.6:
        properties = {name: inner() for name in rng.sample("zyxw", rng.randint(0, 3))}
        schema = rng.choice(
            [
                {"type": "object", "properties": properties, "required": ["x", "z"]},
                {"type": "array", "items": inner()},
                {rng.choice(["oneOf", "oneOf", "anyOf"]): list(properties.values())},
            ]
        )
    extras = {"description": ["One.", "Two\nlines", ""], "title": ["T"], "examples": [["e", 2], []], "nullable": [True]}
    extras["default"] = ['é"', 3, 0.5, None, [1, "a"], {"k": True}]
    return schema | {key: rng.choice(values) for key, values in extras.items() if rng.random() < 0.3}


def test_any_schema_is_declared_as_harmony_does(tokenizer):
    rng = random.Random(0)
    tools = [Tool(f"t{n}", rng.choice(["", "A.", "A.\r\n\nB.\n"]), random_schema(rng, 3)) for n in range(300)]
    assert_same(tokenizer, Conversation([ASK], tools), [instructed(tools=tools), said("user", "Rain?")])


def test_a_last_answer_is_continued_and_what_harmony_lacks_is_refused(tokenizer):
    chat = Conversation([ASK, Message("assistant", "It <| is", reasoning="Hm.")], continue_final_message=True)
    assert tokenizer.render(chat).endswith("Hm.<|end|><|start|>assistant<|channel|>final<|message|>It <| is")
    for turn, reason in ((Message("critic", "No."), "no role 'critic'"), (Message("tool", "wet"), "follows no call")):
        with pytest.raises(InvalidRequestError, match=reason):
            tokenizer.render(Conversation([ASK, turn]))
