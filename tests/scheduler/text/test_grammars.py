"""Constraints, through real grammar processes and a real tokenizer. A random walk stands in for the model."""

import asyncio
import contextlib
import datetime
import enum
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema_rs
import numpy as np
import psutil
import pydantic
import pytest
from transformers import AutoTokenizer

from phalanx.errors import InvalidRequestError, OverloadedError
from phalanx.scheduler.frontend.guidance import Guidance, PromptEnd
from phalanx.scheduler.request import Limits
from phalanx.scheduler.sampling import Constraint, Sampling
from phalanx.scheduler.text.conversation import Conversation, Message, Tool
from phalanx.scheduler.text.grammars import budget, process, wire
from phalanx.scheduler.text.grammars.budget import GrammarUsage, judge
from phalanx.scheduler.text.grammars.guides import Grammars, Guide
from phalanx.scheduler.text.replies.plan import ReplyPlan
from phalanx.scheduler.text.replies.reasoning import HARMONY, THINK
from phalanx.scheduler.text.tokenizer import Tokenizer
from phalanx.scheduler.text.tools import FORMATS, mistral
from tests.models import REAL
from tests.scheduler.text.replies import ANALYSIS

END, TOOL_CALL, ROWS = 2, 49_152, 49_154
"""The fine-tune below has rows for its two tags, and none for [PAD]."""
TO_FIND = "<|channel|>commentary to=functions.find <|constrain|>json<|message|>"
RUNAWAY = "((a{1000}){1000}){1000}"


class Walker:
    def __init__(self):
        pretrained = AutoTokenizer.from_pretrained(REAL)
        pretrained.add_tokens(["<tool_call>", "</tool_call>", "[PAD]"])
        self.text = Tokenizer(pretrained)
        self.grammars = Grammars(self.text, Limits(1000, ROWS, frozenset([END])))
        self.short = np.array([len(self.text.backend.id_to_token(i)) == 1 for i in range(ROWS)])
        self.closers = [END, *self.text.encode('"'), *self.text.encode("}"), *self.text.encode("]")]

    def guide(self, constraint):
        return contextlib.closing(Guide(self.grammars, constraint))

    async def walk(self, constraint, seed=0):
        """A text that the masks allow. It tends to close what is open, so that it ends."""
        rng, token_ids = random.Random(seed), []
        with self.guide(constraint) as guide:
            while token_ids[-1:] != [END]:
                allowed = unpack(await guide.advance(token_ids[-1:]))
                closers = [i for i in self.closers if i in allowed and rng.random() < 0.3]
                short = allowed[self.short[allowed]]
                token_ids.append(int(rng.choice(closers or list(short if len(short) else allowed))))
        assert not self.text.special_ids.intersection(token_ids[:-1])
        return self.text.decode(token_ids[:-1])

    async def allows(self, constraint, text):
        with self.guide(constraint) as guide, contextlib.suppress(InvalidRequestError):
            return END in unpack(await guide.advance(self.text.encode(text)))
        return False


def unpack(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask.bits, np.uint8), bitorder="little"))


def schema(value):
    return Constraint("json_schema", json.dumps(value))


def choice(*texts):
    return Constraint("choice", json.dumps(texts))


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def walker(run):
    walker = Walker()
    yield walker
    run(walker.grammars.close())


@pytest.mark.parametrize("text", ["<filename>", "a <|im_end|> b", "<tool_call>", "[PAD]", "é 是"])
def test_text_that_spells_an_added_token_is_text(run, walker, text):
    quoted = json.dumps(text, ensure_ascii=False)
    regex = Constraint("regex", text.replace("|", r"\|").replace("[", r"\["))
    lark, gbnf = Constraint("grammar", f"start: {quoted}"), Constraint("grammar", f"root ::= {quoted}")
    for constraint in (choice(text), regex, lark, gbnf):
        assert run(walker.walk(constraint)) == text
    for value in ({"const": text}, {"enum": [text]}):
        assert run(walker.walk(schema(value))) == quoted


def test_a_token_past_the_embedding_is_never_allowed_and_a_grammar_can_name_a_special_one(run, walker):
    with walker.guide(Constraint("regex", ".*")) as guide:
        allowed = unpack(run(guide.advance([])))
    assert len(allowed) > 40_000 and allowed.max() < ROWS
    with walker.guide(Constraint("grammar", "start: <filename>")) as guide:
        assert list(unpack(run(guide.advance([])))) == walker.text.encode("<filename>")


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    format: bool = True


Digit = Annotated[int, pydantic.Field(ge=0, le=9)]


@pytest.mark.parametrize(
    "annotation",
    [
        pydantic.UUID4,
        pathlib.Path,
        dict[Colour, Digit],
        dict[Level, Digit],
        dict[Literal["x"], Dog],
        dict[uuid.UUID, Digit],
        dict[datetime.date, Digit],
        dict[Annotated[str, pydantic.Field(min_length=2, max_length=3)], Digit],
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
        tuple[pydantic.SecretStr, bool],
    ],
    ids=lambda annotation: str(annotation)[:40],
)
def test_pydantic_reads_what_its_schemas_allow(run, walker, annotation):
    model = pydantic.create_model("Reply", value=annotation, __config__={"extra": "forbid"})
    texts = {run(walker.walk(schema(model.model_json_schema()), seed)) for seed in range(6)}
    assert len(texts) > 1
    for text in texts:
        model.model_validate_json(text)


def record(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}, **more}


EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


@pytest.mark.parametrize(
    ("given", "good", "bad"),
    [
        (record({"type": "string"}), {"any": 1}, [{"a": "b"}]),
        (record({"enum": ["a", "b"]}, required=["a", "b"]), {"a": 1, "b": 2}, [{"a": 1}, {"a": 1, "b": 2, "c": 3}]),
        (record({"type": "string", "pattern": "^k"}), {"key": 1}, [{"a": 1}, {"key": "b"}]),
        (record({"maxLength": 2}, properties={"long": {}, "ok": {"const": "x"}}), {"ok": "x"}, [{"long": 1}]),
        (record({"const": "a"}, properties={"b": {}}), {"a": 1}, [{"b": 1}, {"a": "b"}]),
        (record(False), {}, [{"a": 1}]),
        ({"type": "string", "format": "email", "pattern": EMAIL}, "a.b@c.de", [".a@c.de", "a..b@c.de"]),
        ({"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)\d*$"}]}, 1.5, [""]),
        ({"anyOf": [{"not": {}}, {"type": "string", "format": "cuid"}]}, "x", [1]),
        ({"type": "string", "format": "date"}, "2020-01-02", ["soon"]),
        ({"const": {"format": "odd", "not": {}}}, {"format": "odd", "not": {}}, [{}]),
    ],
)
def test_a_schema_is_enforced_keys_and_all(run, walker, given, good, bad):
    for value in (good, *bad):
        assert jsonschema_rs.is_valid(given, value, validate_formats=True) == (value is good)
        assert run(walker.allows(schema(given), json.dumps(value))) == (value is good), value


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        (schema({"$ref": "#"}), r"no text can match it; look for a rule or \$ref that leads only to itself"),
        (Constraint("grammar", "start: start"), "no text can match it"),
        (schema(record({"pattern": "a", "maxLength": 3})), "its propertyNames is too complex"),
        (schema(record({"$ref": "#/propertyNames"})), "leads only to itself"),
        (schema([]), "must be a JSON object"),
    ],
)
def test_a_refusal_can_be_read(run, walker, constraint, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        run(walker.walk(constraint))


def plan(tool_format, constraint=None, **options):
    tools = [Tool("find", parameters={"properties": {"at": {"type": "string", "format": "path"}}})]
    chat, formats = Conversation([Message("user", "Hi")], tools, **options), FORMATS | {"named": mistral.NAMED}
    return ReplyPlan(chat, Sampling(constraint=constraint), formats.get(tool_format), None)


@pytest.mark.parametrize(
    ("tool_format", "call"),
    [
        ("hermes", '<tool_call>\n{"name": "find", "arguments": {"at": "a"}}\n</tool_call>'),
        ("llama3_json", '{"name": "find", "parameters": {"at": "a"}}'),
        ("llama3_json", '<|python_tag|>{"name": "find", "parameters": {}}'),
        ("granite", '<|tool_call|>[{"name": "find", "arguments": {"at": "a"}}]'),
        ("mistral", '[TOOL_CALLS][{"name": "find", "arguments": {"at": "a"}}]'),
        ("named", '[TOOL_CALLS]find[ARGS]{"at": "a"}'),
        ("qwen3_coder", "<tool_call>\n<function=find>\n<parameter=at>\na\n</parameter>\n</function>\n</tool_call>"),
        ("nemotron_json", '<TOOLCALL>[{"name": "find", "arguments": {"at": "a"}}]</TOOLCALL>'),
        ("lfm2", """<|tool_call_start|>[find(at='it's (a)', more={"k": [")"]})]<|tool_call_end|>"""),
    ],
)
@pytest.mark.parametrize("wanted", [schema({"required": ["n"], "type": "object"}), choice('{"n": 1}')])
def test_with_auto_the_reply_is_a_call_or_matches_the_constraint(run, walker, tool_format, call, wanted):
    sampling, reader = (planned := plan(tool_format, wanted)).sampling, planned.reader("")
    texts = call, '{"n": 1}', call.replace("find", "lose"), "Hello"
    assert [run(walker.allows(sampling.constraint, text)) for text in texts] == [True, True, False, False]
    with walker.guide(sampling.constraint) as guide:
        first = unpack(run(guide.advance([])))
    assert (TOOL_CALL in first) == call.startswith("<tool_call>")
    assert any(walker.text.decode([token_id]).startswith("{") for token_id in first)
    reader.add(call, is_last=True)
    assert [part.name for part in reader.take_parts()] == ["find"]


def test_the_parameters_of_a_forced_call_are_adapted_too(run, walker):
    sampling = plan(None, tool_choice="required").sampling
    assert run(walker.allows(sampling.constraint, '{"name": "find", "arguments": {"at": "/a"}}'))


def test_a_choice_of_60000_strings_is_served(run, walker):
    texts = [f"{random.Random(i).getrandbits(40):x}" for i in range(60_000)]
    assert run(walker.walk(choice(*texts))) in texts


def test_1024_completions_send_a_large_schema_once(run, walker, monkeypatch):
    frame, sent = process.frame, []
    constraint = schema({"enum": [f"{i:012}" for i in range(60_000)]})

    def spy(kind, payload=b"", subject=0):
        sent.append(len(payload) if kind != wire.START else 0)
        return frame(kind, payload, subject)

    async def follow():
        with walker.guide(constraint) as guide:
            return await guide.advance((unpack(await guide.advance([]))[:1]).tolist())

    async def call():
        with walker.guide(constraint) as trial:
            await trial.advance([])
        return await asyncio.gather(*(follow() for _ in range(1024)))

    monkeypatch.setattr(process, "frame", spy)
    assert len({mask.bits for mask in run(call())}) == 1
    assert len(constraint.text) < sum(sent) < 1.1 * len(constraint.text)


@pytest.mark.parametrize(
    "regexes",
    [
        [RUNAWAY] * 12,
        pytest.param([f"{RUNAWAY}{i}" for i in range(12)], marks=pytest.mark.slow),
        pytest.param([f"[bc]{RUNAWAY}"], marks=pytest.mark.slow),
    ],
    ids=["the same", "all different", "after a token"],
)
def test_runaway_grammars_are_refused_in_bounded_memory_and_hold_up_no_other(run, walker, regexes):
    async def scene():
        steady, peak = Constraint("regex", "[a-z]{40}"), 0
        expected = await walker.walk(steady)
        bad = [asyncio.create_task(walker.walk(Constraint("regex", regex))) for regex in regexes]
        await asyncio.sleep(0.1)
        assert await walker.walk(choice(regexes[-1])) == regexes[-1]
        # llguidance gives up on the last case by itself, in a fraction of a second.
        assert len(bad) == 1 or not all(task.done() for task in bad)
        while not (peak and all(task.done() for task in bad)):
            assert await walker.walk(steady) == expected
            for child in psutil.Process().children():
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, child.memory_info().rss if "grammars" in str(child.cmdline()) else 0)
            await asyncio.sleep(0.05)
        return [task.exception() for task in bad], peak

    errors, peak = run(scene())
    assert 0 < peak < 3 * budget.MAX_GROWTH_BYTES
    assert "Cannot enforce the regex" in "".join(map(str, errors))
    expected = InvalidRequestError if len(set(regexes)) == 1 else (InvalidRequestError, OverloadedError)
    assert all(isinstance(error, expected) for error in errors)


@pytest.mark.slow
def test_a_grammar_that_compiles_too_long_is_stopped_and_then_refused_without_a_process(run, walker, monkeypatch):
    # The time that optional properties take grows with the square of their number.
    wide = json.dumps({"properties": {f"{i:x}": {} for i in range(15_000)}}, separators=(",", ":"))
    constraint = Constraint("grammar", "start: a b c d e f\n" + "".join(f"{rule}: %json {wide}\n" for rule in "abcdef"))
    for _ in range(2):
        with pytest.raises(InvalidRequestError, match=r"over (10 s of CPU time|512 MiB); simplify it"):
            run(walker.walk(constraint))
        monkeypatch.setattr(walker.grammars, "shared", None)


def test_a_grammar_is_blamed_only_on_evidence():
    grown = budget.MAX_GROWTH_BYTES + 1
    brief = GrammarUsage(9, 9, 0.001, 0.01, 0)
    assert judge([GrammarUsage(1, 1, 3, 3, grown - 1), brief], 0) is None
    assert judge([GrammarUsage(1, 1, budget.MAX_CPU_S + 1, 40, 0), brief], 0)[1:] == ([1], ())
    assert judge([GrammarUsage(1, 1, 3, 3.1, grown), brief], 0)[1:] == ([1], ())
    assert judge([GrammarUsage(1, 1, 2, 4, grown), GrammarUsage(2, 2, 2, 4, grown), brief], 0)[1:] == ((), [1, 2])
    assert judge([brief], budget.MAX_BYTES + 1)[1:] == ((), ())


@pytest.mark.parametrize(
    ("reasoning", "tail", "allowed", "forbidden"),
    [
        (THINK, "", ['{"n": 1}', '<think>Any {</think>\n\n{"n": 1}'], ["Hm", "<think>Hm", "<think></think>\n\nHm"]),
        (THINK, "<think>\n", ['Hm.</think>\n\n{"n": 1}'], ['{"n": 1}']),
        (THINK, "</think>\n\n", ['{"n": 1}'], ['<think></think>\n\n{"n": 1}']),
        (
            HARMONY,
            "",
            [f'{ANALYSIS}<|channel|>final<|message|>{{"n": 1}}', f"{ANALYSIS}{TO_FIND}{{}}"],
            [
                '{"n": 1}',
                f"{ANALYSIS}<|channel|>final<|message|>Hm",
                f"{ANALYSIS}{TO_FIND.replace('find', 'lose')}{{}}",
            ],
        ),
        (HARMONY, "<|end|>", ['<|start|>assistant<|channel|>final<|message|>{"n": 1}'], [ANALYSIS]),
    ],
)
def test_a_grammar_holds_only_after_the_thought(run, walker, reasoning, tail, allowed, forbidden):
    chat = Conversation([Message("user", "Hi")], [Tool("find")] * (reasoning is HARMONY))
    planned = ReplyPlan(chat, Sampling(constraint=choice('{"n": 1}')), FORMATS["openai"], reasoning)
    prelude = planned.prelude(tail)
    guidance = Guidance(planned, [PromptEnd(tail=tail)], walker.text, Limits(99, ROWS, frozenset([END])))
    # A forced run of text has to be in its own tokens.
    runs = [prelude.opening, prelude.closing, prelude.to_answer, *prelude.to_calls] if prelude else []
    boundary = "(" + "|".join(map(re.escape, filter(None, [*runs, '{"n": 1}']))) + ")"

    async def takes(text):
        with contextlib.closing(guidance.new_guide(walker.grammars)) as guide:
            mask = await guide.advance([])
            for token_id in (i for part in re.split(boundary, text) for i in walker.text.encode(part, False)):
                if token_id not in unpack(mask):
                    return False
                mask = await guide.advance([token_id])
            return END in unpack(mask)

    assert [run(takes(text)) for text in allowed + forbidden] == [True] * len(allowed) + [False] * len(forbidden)
