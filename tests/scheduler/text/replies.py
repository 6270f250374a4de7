# ruff: noqa: RUF001
"""Replies as each kind of model writes them, with what they mean."""

from typing import Any, NamedTuple

from phalanx.scheduler.text.replies.reasoning import HARMONY, THINK, THINK_IN_TEXT, THOUGHT_CHANNEL

TYPES = {"a": {"type": "string"}, "n": {"type": "integer"}, "on": {"type": "boolean"}}
TYPES["maybe"] = {"anyOf": [{"type": "string"}, {"type": "null"}]}
TYPES |= {"list": {"type": "array"}, "map": {"type": "object"}, "code": {"enum": ["12", "True"]}}
TOOLS = {"add": {"type": "object", "properties": TYPES}, "now": {}}
ARGUMENTS = '{"a": "}</tool_call>é\\""}'
ADD = f'{{"name": "add", "arguments": {ARGUMENTS}}}'
ADDED, NOW = ("add", {"a": '}</tool_call>é"'}), ("now", {})
TAGGED = f"<tool_call>\n{ADD}\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant"


class Sample(NamedTuple):
    tools: str | None
    reply: str
    expected: tuple
    """The thought, the text and the calls."""
    reasoning: Any = None
    tail: str = ""


def coded(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def listed(*calls):
    return f"<|tool_call_start|>[{', '.join(calls)}]<|tool_call_end|>"


def unescaped(value):
    calls = listed(f"add(a='{value}', n=1)", f"add(n=2, a='{value}')", f"add(a='{value}')")
    expected = [{"a": value, "n": 1}, {"n": 2, "a": value}, {"a": value}]
    return Sample("lfm2", calls, ("", "", [("add", arguments) for arguments in expected]))


def keywords(written, **values):
    return Sample("lfm2", listed(f"add({written})"), ("", "", [("add", values)]))


def tags_in_a_value(value):
    twice = coded("add", a=value, n=1) + coded("add", n=2, a=value)
    return Sample("qwen3_coder", twice, ("", "", [("add", {"a": value, "n": 1}), ("add", {"n": 2, "a": value})]))


def glm(name, gap="", **values):
    parameters = "".join(f"<arg_key>{key}</arg_key>{gap}<arg_value>{v}</arg_value>{gap}" for key, v in values.items())
    return f"<tool_call>{name}{gap}{parameters}</tool_call>"


def invoked(name, **values):
    parameters = "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in values.items())
    return f'<invoke name="{name}">\n{parameters}</invoke>\n'


def minimax(*calls):
    return f"<minimax:tool_call>\n{''.join(calls)}</minimax:tool_call>"


def deepseek(*calls):
    written = "".join(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>\n" for call in calls)
    return f"<｜tool▁calls▁begin｜>{written}<｜tool▁calls▁end｜>".replace("SEP", "<｜tool▁sep｜>")


def kimi(*calls):
    written = "".join(f" <|tool_call_begin|> {call} <|tool_call_end|>" for call in calls)
    return f"<|tool_calls_section_begin|>{written}<|tool_calls_section_end|>".replace(
        "SEP", "<|tool_call_argument_begin|>"
    )


def gemma(*calls):
    return "".join(f"<|tool_call>call:{call}<tool_call|>" for call in calls).replace("`", '<|"|>')


DSML = (
    '<|function_calls>\n<|invoke name="add">\n<|parameter name="n" string="true"> 5</|parameter>\n'
    '<|parameter name="a" string="false">[5]</|parameter>\n</|invoke>\n<|invoke name="now">\n\n</|invoke>\n'
    "</|function_calls>"
).replace("|", "｜DSML｜")
TYPED = {"a": "12", "n": 12, "maybe": None, "more": [1]}
WRITTEN = {"a": 12, "n": 12, "maybe": "null", "more": [1]}
QUOTING = f"Write {glm('add', a='x')}, or </arg_value> alone."

SAMPLES = [
    Sample(
        "deepseek_v3",
        "So." + deepseek(f"functionSEPadd\n```json\n{ARGUMENTS}\n```", 'functionSEPadd\n```json\n{"a": "```"}\n```'),
        ("", "So.", [ADDED, ("add", {"a": "```"})]),
    ),
    Sample(
        "deepseek_v31",
        f"Hm.</think>{deepseek(f'addSEP{ARGUMENTS}', 'nowSEP{}')}",
        ("Hm.", "", [ADDED, NOW]),
        THINK,
        "<think>",
    ),
    Sample("deepseek_v32", f"So.\n\n{DSML}", ("", "So.", [("add", {"n": " 5", "a": [5]}), NOW])),
    Sample("deepseek_v32", f"Hm.\n\n{DSML}", ("Hm.", "", [("add", {"n": " 5", "a": [5]}), NOW]), THINK, "<think>"),
    Sample("glm45", "\n<think>Hm.</think>\n" + glm("add", "\n", **WRITTEN), ("Hm.", "", [("add", TYPED)]), THINK),
    Sample(
        "glm47", f"Hm.{glm('now')}{glm('add', a=' x ')}", ("Hm.", "", [NOW, ("add", {"a": " x "})]), THINK, "<think>"
    ),
    Sample("glm47", f"{glm('add', a=QUOTING, n=1)} Done.", ("", " Done.", [("add", {"a": QUOTING, "n": 1})])),
    Sample("kimi_k2", "So." + kimi(f"functions.add:0SEP {ARGUMENTS}", "now:1SEP{}"), ("", "So.", [ADDED, NOW])),
    Sample("kimi_k2", "<think>Hm." + kimi("functions.now:0SEP{}"), ("Hm.", "", [NOW]), THINK),
    Sample(
        "minimax_m2",
        "Hm.\n" + minimax(invoked("add", **WRITTEN), invoked("now")),
        ("Hm.", "", [("add", TYPED), NOW]),
        THINK,
        "<think>\n",
    ),
    Sample(
        "minimax_m2",
        minimax(invoked("add", a="\n </parameter> ")).replace('"', "'"),
        ("", "", [("add", {"a": "\n </parameter> "})]),
    ),
    Sample(
        "minimax_m2",
        f"Hm.\n</think>\n\nSo.{minimax(invoked('now'))}",
        ("", "<think>Hm.\n</think>\n\nSo.", [NOW]),
        THINK_IN_TEXT,
        "<think>\n",
    ),
    Sample(
        "gemma4",
        "<|channel>thought\nHm.\n<channel|>So." + gemma('add{a:`}\\n"`x`,map:{`k:`:[-1.5,null,{}]}, n: 1}', "now{}"),
        ("Hm.", "So.", [("add", {"a": '}\\n"<|"|>x', "map": {"k:": [-1.5, None, {}]}, "n": 1}), NOW]),
        THOUGHT_CHANNEL,
    ),
    Sample(
        "gemma4",
        "Hm." + gemma('add{a:bare word,"code":"12"}'),
        ("Hm.", "", [("add", {"a": "bare word", "code": "12"})]),
        THOUGHT_CHANNEL,
        "<|channel>thought\n",
    ),
    Sample("hermes", f"Let me see.\n{TAGGED}\n{TAGGED}\n", ("", "Let me see.", [ADDED] * 2)),
    Sample("hermes", f"{TAGGED} Done.", ("", " Done.", [ADDED])),
    Sample("hermes", '<tool_call>{"name": "now"}', ("", "", [NOW])),
    Sample(
        "hermes", '<tool_call>{"name": "now", "arguments": "{\\"a\\": 1}"}</tool_call>', ("", "", [("now", {"a": 1})])
    ),
    Sample("hermes", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "add"}}</tool_call>', ("", "", [ADDED])),
    Sample("llama3_json", f"<|python_tag|>{ADD}; {ADD}", ("", "", [ADDED] * 2)),
    Sample("llama3_json", '\n{"type": "function", "name": "now", "parameters": {}} Done.', ("", " Done.", [NOW])),
    Sample("granite", f'<|tool_call|>[{ADD}, {{"name": "now", "arguments": {{}}}}]', ("", "", [ADDED, NOW])),
    Sample("granite", f"[\n  {ADD}\n]", ("", "", [ADDED])),
    Sample("granite", f"One moment. <tool_call>[{ADD}]", ("", "One moment.", [ADDED])),
    Sample("mistral", f'[TOOL_CALLS][{ADD[:-1]}, "id": "abcdefghi"}}, {ADD}]', ("", "", [ADDED] * 2)),
    Sample(
        "mistral",
        f"So.[TOOL_CALLS]add[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}[TOOL_CALLS]now{{}}",
        ("", "So.", [ADDED, NOW]),
    ),
    Sample(
        "qwen3_coder",
        f"So.\n\n{coded('add', a='12', n=12, on=True, maybe=7, more=[1])}\n{coded('now')}",
        ("", "So.", [("add", {"a": "12", "n": 12, "on": True, "maybe": "7", "more": [1]}), NOW]),
    ),
    Sample(
        "qwen3_coder",
        coded("add", a='\n  x = "y"\n', maybe=None),
        ("", "", [("add", {"a": '\n  x = "y"\n', "maybe": None})]),
    ),
    Sample(
        "qwen3_coder",
        coded("add", list=["a", True], map="{'k': (None, -1.5, true)}", code=12, a=["a"], on="[f(x)]"),
        (
            "",
            "",
            [
                (
                    "add",
                    {"list": ["a", True], "map": {"k": [None, -1.5, True]}, "code": "12", "a": "['a']", "on": "[f(x)]"},
                )
            ],
        ),
    ),
    tags_in_a_value("It ends with </parameter>, or\n</parameter>\nand then </function>\n</tool_call>."),
    tags_in_a_value(f"For example:\n{coded('add', a='x', n=3)}\nand so on."),
    tags_in_a_value("It begins with <parameter=n>."),
    tags_in_a_value("\n</parameter>\n</function> closes it."),
    Sample("nemotron_json", f"So.\n\n<TOOLCALL>[{ADD}, {ADD}]</TOOLCALL>\n", ("", "So.", [ADDED] * 2)),
    Sample("lfm2", f"So. {listed('add(n=1)', 'now()')}Asking.", ("", "So.Asking.", [("add", {"n": 1}), NOW])),
    Sample("lfm2", f"{listed('now()')}\n{listed(ADD)}", ("", "", [NOW, ADDED])),
    Sample("lfm2", f"{listed('now()')}[now()]<|tool_call_end|>Asking.", ("", "Asking.", [NOW])),
    Sample("lfm2", f"{listed('now()')} [1] Asking.", ("", " [1] Asking.", [NOW])),
    Sample(
        "lfm2", "<|tool_call_start|> [\n add( a = 'x' ,\n ) ,\n] <|tool_call_end|>", ("", "", [("add", {"a": "x"})])
    ),
    Sample("lfm2", "<|tool_call_start|>add(a='x')", ("", "", [("add", {"a": "x"})])),
    keywords(
        "on=True, maybe=None, n=-07, more=false, list=(.5, 1_0,)", on=True, maybe=None, n=-7, more=False, list=[0.5, 10]
    ),
    keywords(
        """map={"k": [true, "a\\/b"]}, list=['it's', {1: None}]""", map={"k": [True, "a/b"]}, list=["it's", {"1": None}]
    ),
    keywords(r"a='\d\/\x4\'\n\x41\101\ud83d\ude00\U00110000', code=''", a="\\d\\/\\x4'\nAA😀\\U00110000", code=""),
    keywords('''a="""say "hi",\n  ok""", from='x', max-n=1''', **{"a": 'say "hi",\n  ok', "from": "x", "max-n": 1}),
    keywords("a='<|tool_call_end|>', more='it's', other=1", a="<|tool_call_end|>", more="it's", other=1),
    unescaped("It's two\nlines, isn't it?"),
    unescaped("sed -n '1,9p' 'f.py'"),
    unescaped("print('a', end=''), f('b'), g(['c'])]"),
    unescaped("x = [f('a')] if 'b', n == 1"),
    Sample("lfm2", f"<think>Hm, so.</think>{listed('now()')}", ("Hm, so.", "", [NOW]), THINK),
    Sample("qwen3_coder", f"Hm.\n\n{coded('now')}\n{coded('now')}\n", ("Hm.", "", [NOW] * 2), THINK, "<think>\n"),
    Sample("qwen3_coder", f"{coded('now')} or\n{coded('now')}", (f"{coded('now')} or", "", [NOW]), THINK, "<think>\n"),
    Sample("qwen3_coder", f"{coded('now')}\n</think>No.", (coded("now"), "No.", []), THINK, "<think>\n"),
    Sample(
        "qwen3_coder", f"Hm. {coded('add', n=1)[:-25]}", (f"Hm. {coded('add', n=1)[:-25]}", "", []), THINK, "<think>"
    ),
    Sample(None, "<think>\nHm, so.\n</think>\n\n  Yes. ", ("Hm, so.", "  Yes. ", []), THINK),
    Sample(None, "\nYes, <think> of it.", ("", "\nYes, <think> of it.", []), THINK),
    Sample(None, "Hm, </ so.\n</think>\n\nYes.", ("Hm, </ so.", "Yes.", []), THINK, "<think>\n"),
    Sample(None, "Hm, and never an end", ("Hm, and never an end", "", []), THINK, "<think>\n"),
    Sample("hermes", f"<think>{TAGGED}?</think>\n\n{TAGGED}", (f"{TAGGED}?", "", [ADDED]), THINK),
    Sample(None, f"{ANALYSIS}<|channel|>final<|message|>Yes.", ("Hm, so.", "Yes.", []), HARMONY),
    Sample(
        "openai",
        f"{ANALYSIS}<|channel|>commentary<|message|>Adding.<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.add <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
        ("Hm, so.", "Adding.", [ADDED]),
        HARMONY,
    ),
    Sample("openai", " to=functions.now<|channel|>commentary json<|message|>{}", ("", "", [NOW]), HARMONY),
    Sample("openai", f"{ANALYSIS}<|channel|>final<|message|>Yes.", ("", "Hm, so.\n\nYes.", [])),
]
