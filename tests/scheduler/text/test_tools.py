import json
import random

import pytest

from phalanx.scheduler.text.tools import FORMATS, detect_format

ADD = '{"name": "add", "arguments": {"a": "}</tool_call>é"}}'
ADDED = ("add", {"a": "}</tool_call>é"})
TAGGED = f"<tool_call>\n{ADD}\n</tool_call>"
UNKNOWN = '<tool_call>{"name": "rm", "arguments": {}}</tool_call>'


@pytest.mark.parametrize(
    ("format", "reply", "text", "calls"),
    [
        ("hermes", "a < b <tool and \n", None, []),
        ("hermes", f"Let me see.\n{TAGGED}\n{TAGGED}\n", "Let me see.", [ADDED] * 2),
        ("hermes", f"{TAGGED} Done.", " Done.", [ADDED]),
        ("hermes", '<tool_call>{"name": "now"}', "", [("now", {})]),
        ("hermes", '<tool_call>{"name": "now", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [("now", {"a": 1})]),
        ("hermes", f"{UNKNOWN} and {TAGGED}", f"{UNKNOWN} and", [ADDED]),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "add", "argu', None, []),
        ("hermes", "<tool_call>" + "[" * 3000 + "</tool_call>", None, []),
        ("llama3_json", f" Write {ADD}", None, []),
        ("llama3_json", '{"answer": 4}', None, []),
        ("llama3_json", "<|py", None, []),
        ("llama3_json", f"<|python_tag|>{ADD}; {ADD}", "", [ADDED] * 2),
        ("llama3_json", '\n{"name": "now", "parameters": {"a": 1}} Done.', " Done.", [("now", {"a": 1})]),
        ("llama3_json", f'{ADD}; {{"name": "a', '; {"name": "a', [ADDED]),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_calls_are_found_and_no_other_text_is_lost_however_it_is_cut(format, reply, text, calls):
    rng = random.Random(0)
    for longest in (1, 3, 9, 30, 10_000):
        reader, given, rest = FORMATS[format](["add", "now"], False), "", reply
        while rest:
            cut = rng.randint(1, longest)
            given, rest = given + reader.add(rest[:cut]), rest[cut:]
        assert given + reader.finish() == (reply if text is None else text)
        assert [(call.name, json.loads(call.arguments)) for call in reader.calls] == calls


def test_a_call_is_given_as_it_closes_and_only_the_first_if_one_is_wanted():
    reader = FORMATS["hermes"](["add"], True)
    assert (reader.add(f"So{TAGGED}"), len(reader.calls)) == ("So", 1)
    assert (reader.add(TAGGED), len(reader.calls)) == ("", 1)


def test_the_format_is_read_off_the_template():
    templates = "{{ '<tool_call>' }}", "{{ 'Environment: ipython' }}", "{{ messages }}", None
    assert list(map(detect_format, templates)) == ["hermes", "llama3_json", None, None]
