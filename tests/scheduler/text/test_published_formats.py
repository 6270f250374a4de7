"""Each format against what its makers publish. published.py says how to add templates."""

import json
import random

import pytest
from transformers import PreTrainedTokenizerFast

from phalanx.scheduler.frontend.guidance import PromptEnd
from phalanx.scheduler.sampling import Sampling
from phalanx.scheduler.text.conversation import Conversation, Message, Tool, ToolCall
from phalanx.scheduler.text.replies.plan import ReplyPlan
from phalanx.scheduler.text.replies.reasoning import HARMONY, THINK
from phalanx.scheduler.text.tokenizer import Tokenizer
from phalanx.scheduler.text.tools import detect_format
from tests.models import GRANITE
from tests.scheduler.text.published import LFM2_STAND_IN, LOCAL, SMOLLM3, from_hub, harmony_encoding
from tests.scheduler.text.replies import SAMPLES, TOOLS
from tests.scheduler.text.stand_ins import STAND_INS
from tests.scheduler.text.test_tools import cuts, parser_of, read

FROM_HUB = {"granite": GRANITE, "hermes": SMOLLM3}
WRITTEN = {"lfm2": LFM2_STAND_IN, **STAND_INS}
ARGUMENTS = {"a": 'two\n"lines"', "n": 3, "on": True}
TOOL_LIST = [Tool("add", "Adds.", TOOLS["add"]), Tool("now")]
THINKING = {"enable_thinking": True}
ASKED = [Message("system", "Be brief."), Message("user", "Add them.")]
CALLS = [ToolCall("call_1", "add", json.dumps(ARGUMENTS)), ToolCall("call_2", "add", '{"n": 4}')]


@pytest.fixture(params=[*FROM_HUB, *WRITTEN, *LOCAL], ids=lambda source: getattr(source, "stem", source))
def published(request, tiny):
    pretrained = PreTrainedTokenizerFast.from_pretrained(tiny, bos_token="<s>")
    if request.param in FROM_HUB:
        pretrained.chat_template = from_hub(FROM_HUB[request.param]).chat_template
    else:
        pretrained.chat_template = WRITTEN.get(request.param) or request.param.read_text()
    expected = getattr(request.param, "name", request.param).partition(".")[0]
    assert (detect_format(pretrained.chat_template) or "none") == expected
    return Tokenizer(pretrained)


def test_a_turn_as_the_template_writes_it_is_read_back(published):
    if not published.tool_format:
        pytest.skip("Its calls are in no format that we read.")
    turn = Message("assistant", "", CALLS[:1], reasoning="Hm, so.")
    prompt = published.render(chat := Conversation(ASKED, TOOL_LIST, template_variables=THINKING))
    whole = published.render(Conversation([*ASKED, turn], TOOL_LIST, add_generation_prompt=False))
    # Some templates move the system message to the last turn.
    ending = prompt[prompt.rindex("Add them.") :]
    # Nemotron Nano 2's opens a thought in a prompt, and shows none in a finished turn.
    ending = ending if ending in whole else ending.rpartition("<think>")[0]
    start = whole.rindex(ending) + len(ending)
    reader = ReplyPlan(chat, Sampling(), published.tool_format, published.reasoning).reader(ending)
    reader.add(whole[start:], is_last=True)
    parts = reader.take_parts()
    assert [(part.name, json.loads(part.text)) for part in parts if part.kind == "call"] == [("add", ARGUMENTS)]
    assert [part.text for part in parts if part.kind == "thought"] == ["Hm, so."] * ("Hm, so." in whole)
    # All that is left is the end of the turn, which a model's end token stands for.
    assert all(len(part.text) < 20 for part in parts if part.kind == "text")


def random_arguments(rng):
    def text():
        pieces = ["'", '"', "\\", "\\n", "\n", " ", ", ", "n=1", "(", ")", "]", "{", "é😀", "True", "12", "now(", "<"]
        return "".join(rng.choices(pieces, k=rng.randrange(7)))

    def value(depth):
        plain = [text(), rng.random() < 0.5, None, rng.randint(-9, 9), rng.uniform(-1, 1) * 10 ** rng.randint(-9, 20)]
        return rng.choice([*plain, [value(depth - 1)], {text(): value(depth - 1)}] if depth else plain)

    values = {"a": text(), "n": rng.randint(-9, 9), "on": rng.random() < 0.5, "maybe": rng.choice([None, text()])}
    values |= {"list": [value(2), value(2)], "map": {text(): value(2)}}
    return dict(rng.sample(sorted(values.items()), rng.randint(0, len(values))))


def test_any_parallel_calls_in_the_history_are_read_back_however_they_are_cut(published):
    if not (layout := published.tool_format and published.tool_format.layout):
        pytest.skip("Its calls are in no format that we write.")
    rng, start = random.Random(0), (*layout.opening, *layout.before)[0].partition("NAME")[0]
    for _ in range(60):
        wanted = [("add", random_arguments(rng)) for _ in range(rng.randint(1, 3))]
        calls = [ToolCall(f"call_{n}", name, json.dumps(arguments)) for n, (name, arguments) in enumerate(wanted)]
        turns = [*ASKED, Message("assistant", "A remark.", calls), Message("tool", "A result.", tool_call_id="call_0")]
        turn = published.render(Conversation(turns, TOOL_LIST)).partition("A remark.")[2].partition("A result.")[0]
        found = read(published.tool_format.read, cuts(turn[turn.index(start) :], rng), streams=rng.random() < 0.5)[2]
        assert [(name, json.loads(arguments)) for name, arguments in found] == wanted, turn


def test_lfm2s_template_writes_every_call_that_it_can_write_rightly(tiny):
    pretrained = PreTrainedTokenizerFast.from_pretrained(tiny, chat_template=LFM2_STAND_IN)
    calls = [ToolCall("c", "add", json.dumps({"a": value})) for value in ("it's", "C:\\new")]
    prompt = Tokenizer(pretrained).render(Conversation([Message("assistant", "", [call]) for call in calls]))
    assert "[add(a='it's')]" in prompt and r'[add(a="C:\\new")]' in prompt


def test_a_prompt_that_ends_with_results_has_the_text_beside_the_calls_before_them(published):
    turns = [*ASKED, Message("assistant", "A remark.", CALLS[:1]), Message("tool", "A result.", tool_call_id="call_1")]
    prompt = published.render(Conversation(turns, TOOL_LIST))
    assert prompt.index("A remark.") < prompt.index("lines") < prompt.index("A result.")


def test_a_chat_goes_on_after_a_call_that_was_cut_short(published):
    turns = [*ASKED, Message("assistant", "", [ToolCall("call_1", "add", '{"a": "half of i')])]
    prompt = published.render(Conversation([*turns, Message("tool", "An error.", tool_call_id="call_1")], TOOL_LIST))
    assert "half of i" in prompt and "An error." in prompt


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": True}, {"enable_thinking": False}], ids=str)
def test_a_reply_is_thought_only_as_far_as_its_prompt_or_its_own_tags_say(published, variables):
    prompt = published.render(chat := Conversation(ASKED, template_variables=variables))
    tags, ending = published.reasoning or THINK, prompt.rpartition("Add them.")[2]
    is_open = ending.count(tags.opening) > ending.count(tags.closing)
    end = PromptEnd.of(published.encode(prompt), chat, published)
    reader = ReplyPlan(chat, Sampling(), None, published.reasoning).reader(end.tail, end.is_within)
    assert bool(reader and reader.is_in_thought) == is_open


def test_history_shows_every_call_and_result_and_only_the_thought_that_the_template_wants(published):
    turns = [*ASKED, Message("assistant", "Four.", reasoning="Old thought."), Message("user", "Again.")]
    turns.append(Message("assistant", "A remark.", CALLS, reasoning="New thought."))
    turns += [Message("tool", f"result {call.id[-1]}", tool_call_id=call.id) for call in CALLS]
    prompt = published.render(Conversation(turns, TOOL_LIST, template_variables=THINKING))
    assert all(text in prompt for text in ("Be brief.", "A remark.", "lines", "result 1", "result 2")), prompt
    assert "Old thought." not in prompt
    template = published.pretrained.chat_template
    assert ("New thought." in prompt) == ("reasoning_content" in template or "message.thinking" in template)
    if published.tool_format:
        assert "Result of" not in prompt


def test_a_long_task_shows_every_call_in_the_format_that_is_read(published):
    turns = list(ASKED)
    for n in range(3):
        turns.append(Message("assistant", f"Step {n}.", [ToolCall(f"call_{n}", "add", f'{{"n": {n}}}')]))
        turns.append(Message("tool", f"result {n}", tool_call_id=f"call_{n}"))
    prompt = published.render(Conversation([*turns, Message("user", "Go on.")], TOOL_LIST))
    assert all(f"Step {n}." in prompt and f"result {n}" in prompt for n in range(3))
    if layout := published.tool_format and published.tool_format.layout:
        start = (*layout.opening, *layout.before)[0].partition("NAME")[0]
        for n in range(3):
            # Gemma's template puts a turn's text after its calls.
            step = prompt[prompt.index(f"result {n - 1}" if n else "Add them.") : prompt.index(f"result {n}")]
            calls = read(published.tool_format.read, [step[step.index(start) :]])[2]
            assert [(name, json.loads(arguments)) for name, arguments in calls] == [("add", {"n": n})]


@pytest.mark.parametrize(
    "roles", ["uu", "suu", "usu", "sus", "suasu", "dduu", "sau", "uaau"], ids=lambda roles: f"roles-{roles}"
)
def test_turns_in_any_order_are_all_shown(published, roles):
    names = {"u": "user", "s": "system", "d": "developer", "a": "assistant"}
    prompt = published.render(Conversation([Message(names[role], f"text {n}.") for n, role in enumerate(roles)]))
    assert [prompt.count(f"text {n}.") for n in range(len(roles))] == [1] * len(roles)


def test_no_effort_leaves_no_room_for_thought(published):
    usual, silent = (
        published.render(Conversation(ASKED, template_variables=v)) for v in (THINKING, {"reasoning_effort": "none"})
    )
    if reasoning := published.reasoning:
        assert reasoning.prelude(usual, ()).closing
        # Some of Gemma's templates turn thought off only by leaving a token out of the system turn.
        assert not getattr(reasoning.prelude(silent, ()), "closing", "") or usual.count("<|think|>") > silent.count(
            "<|think|>"
        )
    else:
        assert usual == silent


@pytest.mark.parametrize(
    "sample", [sample for sample in SAMPLES if sample.reasoning is HARMONY], ids=lambda s: s.reply[-20:]
)
def test_harmony_is_read_as_openais_library_reads_it(sample):
    import openai_harmony as harmony

    encoding = harmony_encoding()
    token_ids = encoding.encode(sample.reply, allowed_special="all")
    thought, text, calls = "", "", []
    for message in encoding.parse_messages_from_completion_tokens(token_ids, harmony.Role.ASSISTANT):
        if message.recipient:
            calls.append((message.recipient.removeprefix("functions."), message.content[0].text))
        elif message.channel == "analysis":
            thought += message.content[0].text
        else:
            text += message.content[0].text
    assert read(parser_of("openai", HARMONY), [sample.reply], streams=True) == (thought, text, calls)
