# ruff: noqa: RUF001
import json
import random
import sys

import pytest

from phalanx.scheduler.text.replies.reader import ReplyReader, read_text
from phalanx.scheduler.text.replies.reasoning import HARMONY, THINK
from phalanx.scheduler.text.tools import FORMATS, detect_format
from tests.scheduler.text.replies import (
    ADD,
    ADDED,
    SAMPLES,
    TAGGED,
    TOOLS,
    deepseek,
    gemma,
    glm,
    invoked,
    kimi,
    listed,
    minimax,
)

UNKNOWN = '<tool_call>{"name": "rm", "arguments": {}}</tool_call>'


def read(parser, pieces, **options):
    """The thought, the text, and each call's name and arguments."""
    reader, parts = ReplyReader(parser, TOOLS, **options), []
    for index, piece in enumerate(pieces):
        reader.add(piece, is_last=index == len(pieces) - 1)
        parts += reader.take_parts()
    thought, text = ("".join(part.text for part in parts if part.kind == kind) for kind in ("thought", "text"))
    calls = [part for part in parts if part.kind == "call"]
    return thought, text, [(c.name, "".join(p.text for p in calls if p.index == c.index)) for c in calls if c.id]


def cuts(text, rng):
    places = sorted(rng.sample(range(len(text) + 1), rng.randint(0, min(len(text), rng.choice([2, 20, 5000])))))
    return [text[start:stop] for start, stop in zip([0, *places], [*places, len(text)], strict=True)]


def parser_of(tool_format, reasoning=None, tail=""):
    then = FORMATS[tool_format].read if tool_format and reasoning is not HARMONY else read_text
    tags = FORMATS[tool_format].markers[:1] if tool_format else ()
    return reasoning.parser(tail, then, call_tags=tags) if reasoning else then


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.reply[:30])
@pytest.mark.parametrize("streams", [False, True])
def test_each_format_is_read_however_it_is_cut(sample, streams):
    rng = random.Random(0)
    for _ in range(10):
        parser = parser_of(sample.tools, sample.reasoning, sample.tail)
        thought, text, calls = read(parser, cuts(sample.reply, rng), streams=streams)
        assert (thought, text, [(name, json.loads(arguments)) for name, arguments in calls]) == sample.expected


@pytest.mark.parametrize("streams", [False, True])
def test_any_damage_to_a_reply_is_read_alike_however_it_is_cut(streams):
    rng = random.Random(1)
    for _ in range(1500):
        sample, pieces = rng.choice(SAMPLES), []
        for piece in cuts(sample.reply, rng):
            pieces += rng.choices([[piece], [], [piece, piece], [rng.choice(SAMPLES).reply[:20]]], [20, 1, 1, 1])[0]
        reply = "".join(pieces)[: rng.choice([None, rng.randrange(200)])]
        parser = parser_of(sample.tools, sample.reasoning, sample.tail)
        options = {"streams": streams, "single": rng.random() < 0.2}
        whole = read(parser, [reply], **options)
        assert read(parser, cuts(reply, rng), **options) == read(parser, [*reply, ""], **options) == whole
        if not (whole[2] or sample.reasoning or sample.tools == "openai"):
            assert whole[1] == reply
        assert streams or all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])


@pytest.mark.parametrize(
    ("tool_format", "reply", "text", "calls"),
    [
        ("hermes", "a < b <tool and \n", None, []),
        ("hermes", f"{UNKNOWN} and {TAGGED}", f"{UNKNOWN} and", [ADDED]),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"a": 1', None, []),
        ("hermes", "<tool_call>" + "[" * 3000 + "</tool_call>", None, []),
        ("hermes", '<tool_call>{"name": ' + "[" * 3000 + "]" * 3000 + "}</tool_call>", None, []),
        ("llama3_json", f" Write {ADD}", None, []),
        ("llama3_json", '{"answer": 4}', None, []),
        ("llama3_json", "<|py", None, []),
        ("llama3_json", f'{ADD}; {{"name": "a', '; {"name": "a', [ADDED]),
        ("granite", "[1, 2] is a list", None, []),
        ("mistral", "[TOOL_CALLS]rm[ARGS]{}", None, []),
        ("qwen3_coder", "<tool_call>\n<function=add>\n<parameter=a>\nunfinished", None, []),
        ("deepseek_v3", deepseek("functionSEPadd\n{}"), None, []),
        ("deepseek_v31", deepseek("rmSEP{}"), None, []),
        ("glm47", f"{glm('rm')} <tool_call>add is a tool", None, []),
        ("kimi_k2", kimi("call_1SEP{}"), None, []),
        ("minimax_m2", minimax(invoked("rm", a=1)), None, []),
        ("gemma4", gemma("rm{}", "add{a:`x}", f"add{{list:{'[' * 3000}{']' * 3000}}}"), None, []),
        ("lfm2", listed(), None, []),
        ("lfm2", listed("rm(a='x')"), None, []),
        ("lfm2", listed("add('x')"), None, []),
        ("lfm2", listed("add(n=1+1)"), None, []),
        ("lfm2", listed("add(n=nan)"), None, []),
        ("lfm2", listed("add(a=__import__('os').getcwd())"), None, []),
        ("lfm2", listed(f"add(list={'[' * 3000}{']' * 3000})"), None, []),
        ("lfm2", "<|tool_call_start|>[add(a='print('x')", None, []),
        ("lfm2", listed("add(a='x', 5)") + listed("now()"), listed("add(a='x', 5)"), [("now", {})]),
        ("lfm2", listed("now()", "rm()"), ", rm()]<|tool_call_end|>", [("now", {})]),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_unless_calls_are_streamed_what_is_no_whole_call_stays_text(tool_format, reply, text, calls):
    _, given, found = read(FORMATS[tool_format].read, [*reply, ""])
    assert (given, [(name, json.loads(arguments)) for name, arguments in found]) == (text or reply, calls)


@pytest.mark.parametrize(
    ("tool_format", "start", "arguments"),
    [
        ("hermes", '<tool_call>\n{"name": "add", "arguments": {"a": "one tw', '{"a": "one tw'),
        ("llama3_json", '{"name": "add", "parameters": {"a": "one tw', '{"a": "one tw'),
        ("granite", '<|tool_call|>[{"name": "add", "arguments": {"a": "one\ntw', '{"a": "one\\ntw'),
        ("mistral", '[TOOL_CALLS]add[ARGS]{"a": [1, ', '{"a": [1, '),
        ("qwen3_coder", '<tool_call>\n<function=add>\n<parameter=a>\n"one" tw', '{"a": "\\"one\\" tw'),
        ("lfm2", "<|tool_call_start|>[add(a='it's \"one\" tw", '{"a": "it\'s \\"one\\" tw'),
        ("lfm2", "<|tool_call_start|>[add(on=True, list=[None, {'k': 'tw", '{"on": true, "list": [null, {"k": "tw'),
        ("deepseek_v31", '<｜tool▁call▁begin｜>add<｜tool▁sep｜>{"a": "one tw', '{"a": "one tw'),
        ("glm47", "<tool_call>add<arg_key>a</arg_key><arg_value>one tw", '{"a": "one tw'),
        ("minimax_m2", '<minimax:tool_call><invoke name="add"><parameter name="a">one tw', '{"a": "one tw'),
        ("gemma4", '<|tool_call>call:add{n:1,list:[<|"|>one tw', '{"n": 1, "list": ["one tw'),
        ("nemotron_json", '<TOOLCALL>[{"name": "add", "arguments": {"a": "one tw', '{"a": "one tw'),
        ("openai", '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":"o', '{"a":"o'),
    ],
)
def test_arguments_are_given_as_they_come(tool_format, start, arguments):
    reader = ReplyReader(FORMATS[tool_format].read, TOOLS, streams=True)
    reader.add(start)
    assert [(part.name, part.text) for part in reader.take_parts()] == [("add", arguments)]


@pytest.mark.parametrize("streams", [False, True])
def test_only_the_first_call_is_given_if_one_is_wanted(streams):
    _, text, calls = read(FORMATS["hermes"].read, [f"So{TAGGED}", TAGGED], single=True, streams=streams)
    assert (text, len(calls), json.loads(calls[0][1])) == ("So", 1, ADDED[1])


@pytest.mark.parametrize(
    ("tool_format", "start", "repeated"),
    [
        ("lfm2", "", "<|tool_call_start|>[add(a='"),
        ("lfm2", "", "<|tool_call_start|>[now(), add(a='"),
        ("lfm2", "<|tool_call_start|>[add(a='", "(', k"),
        ("lfm2", "<|tool_call_start|>[add(a='('", "   "),
        ("lfm2", "<|tool_call_start|>[add(list=", "[[1], "),
        ("lfm2", "<think>", "<|tool_call_start|>[add(a='"),
        ("qwen3_coder", "", "<function=add>\n<parameter=a>\n"),
        ("glm47", "", "<tool_call>add<arg_key>a</arg_key><arg_value>"),
        ("minimax_m2", "", '<invoke name="'),
        ("kimi_k2", "", "<|tool_call_begin|>"),
        ("gemma4", "", '<|tool_call>call:add{a:<|"|>'),
    ],
)
def test_twice_the_reply_takes_twice_the_work(monkeypatch, tool_format, start, repeated):
    monkeypatch.setattr("phalanx.scheduler.text.replies.reader._MAX_REREAD", 100)

    def function_calls(count):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            read(parser_of(tool_format, THINK), [start, *[repeated] * count])
        finally:
            sys.setprofile(None)
        return len(events)

    assert function_calls(400) < 2.2 * function_calls(200)


def test_thought_is_turned_off_whatever_the_template_does():
    assert THINK.silence("A:<think>\n", "") == "A:<think>\n\n</think>\n\n" == THINK.silence("A:", "")
    assert THINK.silence("A:", "{{ enable_thinking }}") == "A:"
    assert THINK.prelude("A:<think>\n\n</think>\n\n", ()) is None


def test_the_format_is_read_off_the_template():
    templates = {
        "{{ '<tool_call>' }}": "hermes",
        "{{ 'Environment: ipython' }}": "llama3_json",
        "<tool_call><function=f><parameter=p>": "qwen3_coder",
        "<TOOLCALL>[": "nemotron_json",
        "<|tool_call_start|>[": "lfm2",
        "List of tools: <|tool_list_start|>[": "lfm2",
        "List of tools: [": "lfm2",
        "<|tool_call_start|>```python": None,
        "{{ messages }}": None,
        None: None,
    }
    assert {template: detect_format(template) for template in templates} == templates
