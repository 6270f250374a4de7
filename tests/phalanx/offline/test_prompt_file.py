"""Files of prompts, as people save them."""

import json

import pytest

from phalanx.client.messages import generate_request
from phalanx.errors import InvalidRequestError
from phalanx.offline.files.prompt_entry import make_request, own_fields
from phalanx.offline.files.prompt_file import read_entries

HELLO = [{"role": "user", "content": "Hi"}]
ENTRIES = [{"prompt": "Caf\u00e9\u2028], {"}, {"messages": HELLO, "seed": 1}, "plain", HELLO, [1, 2]]
LINES = [json.dumps(entry, ensure_ascii=False) for entry in ENTRIES]


def read(data, name="prompts", form="auto"):
    entries = read_entries(data if isinstance(data, bytes) else data.encode(), name, form)
    return [(line, "error" if isinstance(value, InvalidRequestError) else value) for line, value in entries]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(encoding, end):
    assert read(f"{end}{(end * 2).join(LINES)}".encode(encoding)) == list(zip(range(2, 11, 2), ENTRIES, strict=True))
    text = end.join(["[INST] \u00e9\u2028\f ", " ", "{name} is", ""])
    assert read(text.encode(encoding)) == [(1, "[INST] \u00e9\u2028\f "), (3, "{name} is")]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ENTRIES),
        json.dumps(ENTRIES, indent=2),
        "[\n" + ",\n".join(LINES) + ",\n]",
        "".join(f"\ufeff{line}\n" for line in LINES),
        "\n".join(json.dumps(entry, indent=1) for entry in ENTRIES),
    ],
)
def test_layouts_of_json(text):
    assert [value for _, value in read(text)] == ENTRIES


@pytest.mark.parametrize(
    "bad",
    [
        b'{"prompt": "cut',
        b'{"prompt": "a",',
        b"{",
        b"{'prompt': 1}",
        b'{"prompt": "\xe9"}',
        b"text",
        b"[" * 9999,
        b"[INST] a",
        b'{"messages": [',
    ],
    ids=lambda bad: repr(bad[:20]),
)
def test_a_bad_line_spoils_no_other(bad):
    assert read(b"\n".join([b'{"prompt": "a"}', bad, b'{"prompt": "b"}'])) == [
        (1, {"prompt": "a"}),
        (2, "error"),
        (3, {"prompt": "b"}),
    ]


def test_lines_are_counted_in_broken_arrays_and_long_files():
    text = json.dumps([{"prompt": letter, "n": 1} for letter in "abc"], indent=2).replace('"b"', "b")
    assert read(text) == [(2, {"prompt": "a", "n": 1}), (6, "error"), (10, {"prompt": "c", "n": 1})]
    assert [line for line, _ in read("{'prompt': 'a'}\n" * 10_000)] == list(range(1, 10_001))
    assert read(b"a\n\xe9\nb") == [(1, "a"), (2, "error"), (3, "b")]
    assert read("A long first line\nwith \0 in the second") == [(1, "A long first line"), (2, "error")]
    assert read(LINES[1], form="text") == [(1, LINES[1])]


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [(b" \n", "a", "no prompts"), ("Hi".encode("utf-16-le"), "a", "UTF-16"), (b"prompt\nHi", "a.csv", "table")],
)
def test_files_that_are_refused(data, name, message):
    with pytest.raises(InvalidRequestError, match=message):
        read(data, name)


def test_a_line_of_an_openai_batch():
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "null"}}}
    body = {"model": "m", "messages": HELLO, "max_completion_tokens": 3, "logprobs": True, "top_logprobs": 2}
    body |= {"logit_bias": {"7": -1}, "response_format": schema, "stop": None}
    entry = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    options = {"max_tokens": 3, "logprobs": 2, "logit_bias": {7: -1}, "json_schema": {"type": "null"}, "seed": 5}
    expected = generate_request(HELLO, "", options | {"model_defaults": True})
    assert make_request(entry, {"max_tokens": 256, "seed": 5}, chat=False) == expected
    assert own_fields(entry) == {"custom_id": "a"}


def test_numbers_from_a_table_with_gaps():
    entry = json.loads('{"prompt": "a", "max_tokens": 12.0, "seed": NaN, "top_k": null}')
    assert make_request(entry, {"seed": 5}, chat=False) == generate_request("a", "", {"max_tokens": 12, "seed": 5})


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"question": "a"}, "only question"),
        ({"prompt": None}, "no prompt;"),
        ({"prompt": "a", "messages": HELLO}, "prompt and messages"),
        ({"prompt": ["a", "b"]}, "list of strings"),
        ({"prompt": "a", "max_tokens": "many"}, "max_tokens"),
        ({"prompt": "a", "echo": True}, "echo"),
        ({"prompt": "a", "sampling_params": {"temprature": 0}}, "did you mean temperature"),
        ({"url": "/v1/embeddings", "body": {"input": "a"}}, "/v1/embeddings"),
        (None, "None"),
    ],
)
def test_bad_entries(entry, message):
    with pytest.raises(InvalidRequestError, match=message):
        make_request(entry, {}, chat=False)


def test_priority_is_a_label_beside_a_prompt_and_a_setting_inside_a_wrapper():
    entry = {"prompt": "a", "priority": "high", "sampling": {"priority": 2}}
    assert make_request(entry, {}, chat=False) == generate_request("a", "", {"priority": 2})
    assert own_fields(entry) == {"priority": "high"}


@pytest.mark.parametrize(
    ("entry", "model"),
    [
        ({"prompt": "a", "model": "tuned"}, "tuned"),
        ({"body": {"prompt": "a", "model": "tuned"}}, "tuned"),
        ({"prompt": "a", "model": "gpt-4o"}, "base"),
        ("a", "base"),
    ],
)
def test_a_line_can_name_an_adapter(entry, model):
    assert make_request(entry, {"model": "base"}, False, {"tuned"}).model == model
