"""Reads and writes arguments that have tags around each key and each value.

Nothing in a value is escaped, so a value can hold the format's own tags. A closing tag ends the value only if the call
goes on properly after it, and if it does not pair with an opening tag inside the value.
"""

import json
from collections.abc import Container, Mapping
from typing import Any

from phalanx.scheduler.text.replies.reader import ReplyReader, decode_json, encode_json
from phalanx.scheduler.text.replies.scanner import Reading, Sink
from phalanx.scheduler.text.replies.tags import ParameterTags
from phalanx.scheduler.text.tools.syntax.xml_values import NULLS, bare_text, parameters_of, to_json, types_of


def read_invoke(reader: ReplyReader, opening: str, tags: ParameterTags) -> Reading[bool]:
    """Within an attempt. A call whose opening tag ends with the tool's name, as an attribute."""
    if not (yield from reader.take(opening)) or (written := (yield from reader.word(">"))) is None:
        return False
    if not reader.begin(name := tags.read_key(written)):
        return False
    reader.at += 1
    reader.expect(name, tags)
    return (yield from read_parameters(reader, name, tags))


def read_parameters(reader: ReplyReader, name: str, tags: ParameterTags) -> Reading[bool]:
    """Within a call that has begun. Passes the arguments and the tag that ends them."""
    reader.argue("{")
    keys = set[str]()
    while (yield from reader.take(tags.key)):
        if (written := (yield from reader.word(tags.key_end))) is None:
            return False
        reader.at += len(tags.key_end)
        if (opening := (yield from _open_value(reader, tags))) is None:
            return False
        reader.argue(f"{', ' if keys else ''}{encode_json(key := tags.read_key(written))}: ")
        keys.add(key)
        if not (yield from _value(reader, tags, name, key, keys, opening)):
            return False
    if not (yield from reader.take(tags.call_end)):
        return False
    reader.argue("}")
    reader.end_expected(is_whole=True)
    return True


def write_parameters(tags: ParameterTags, arguments: Mapping[str, Any] | str) -> str:
    """With the tag that ends them. Arguments that are no JSON object stay as they are."""

    def write(key: str, value: Any) -> str:
        named = f"{tags.key}{tags.quote}{key}{tags.quote}{tags.key_end}{tags.gap * tags.is_value_tagged}"
        if isinstance(value, str):
            return f"{named}{tags.value}{value}{tags.value_end}"
        return f"{named}{tags.json_value or tags.value}{json.dumps(value, ensure_ascii=False)}{tags.value_end}"

    parts = [arguments] if isinstance(arguments, str) else [write(key, value) for key, value in arguments.items()]
    return tags.gap.join([*parts, tags.call_end])


def _open_value(reader: ReplyReader, tags: ParameterTags) -> Reading[str | None]:
    """Passes and returns what comes before a value. None if that is a tag, and is missing."""
    if tags.value.strip():
        return (yield from reader.take(*filter(None, (tags.value, tags.json_value)))) or None
    if tags.value:
        reader.at += len((yield from reader.sees(tags.value)))
    return tags.value


def _value(
    reader: ReplyReader, tags: ParameterTags, name: str, key: str, keys: Container[str], opening: str
) -> Reading[bool]:
    """Passes a value and its closing tag. A string is given as it comes."""
    tool = reader.tools[name]
    schema = parameters_of(tool).get(key)
    is_strict = name in reader.strict and schema is not None
    bare = bare_text(schema, tool, tags.value_end) if is_strict and not tags.json_value else None
    if tags.json_value:
        types, is_string = set[str](), opening == tags.value
    else:
        types = set() if is_strict else types_of(schema, tool)
        is_string = not bare.may_be_null if bare else types == {"string"}

    def read(sink: Sink) -> Reading[bool]:
        if is_strict:
            return _strict_text(reader, sink, tags, is_json=not (is_string or bare))
        return _text(reader, sink, tags, keys)

    if is_string:
        reader.argue('"')
        is_whole = yield from read(lambda text: reader.argue(encode_json(text)[1:-1]))
        reader.argue('"' * is_whole)
        return is_whole
    parts: list[str] = []
    is_whole, text = (yield from read(parts.append)), "".join(parts)
    if bare:
        reader.argue(encode_json(None if text in NULLS else text))
    else:
        reader.argue(text if is_strict and _is_json(text) else to_json(text, types))
    return is_whole


def _is_json(text: str) -> bool:
    try:
        decode_json(text)
    except ValueError:
        return False
    return True


def _strict_text(reader: ReplyReader, sink: Sink, tags: ParameterTags, is_json: bool) -> Reading[bool]:
    """Ends where a strict tool's grammar ends it: at the first closing tag that is not inside a string of JSON."""
    # A closing tag that begins with a line break cannot be inside such a string.
    if is_json and "\n" not in tags.value_end and (yield from reader.sees("{", "[", '"')):
        yield from reader.json_value(sink)
    end = (yield from reader.sees(tags.value_end.lstrip())) or (yield from reader.until(sink, tags.value_end))
    reader.at += len(end)
    return bool(end)


def _text(reader: ReplyReader, sink: Sink, tags: ParameterTags, keys: Container[str]) -> Reading[bool]:
    """If no closing tag is sure to end the value, the first that might does. The text after that one is held back."""
    depth, held, fallback = 0, list[str](), -1

    def give(text: str) -> None:
        (held.append if fallback >= 0 else sink)(text)

    while tag := (yield from reader.until(give, tags.value_end, tags.value_end.lstrip(), tags.key)):
        reader.at = after = reader.at + len(tag)
        if tag == tags.key:
            # Once a reply has shown that its tags do not pair up, each later value would be read to the reply's end.
            depth += reader.pairs_tags
        else:
            might_end, is_sure = yield from _look_ahead(reader, tags, keys)
            reader.at = after
            if is_sure and not depth:
                sink("".join(held))
                return True
            if might_end and not reader.pairs_tags:
                return True
            fallback, depth = after if might_end and fallback < 0 else fallback, max(depth - 1, 0)
        give(tag if fallback != after else "")
        held += [tag] * (fallback == after)
    if fallback >= 0:
        reader.at, reader.pairs_tags = fallback, False
    return fallback >= 0


def _look_ahead(reader: ReplyReader, tags: ParameterTags, keys: Container[str]) -> Reading[tuple[bool, bool]]:
    """After a closing tag: whether the call might go on from here, and whether it goes on just as it should."""
    if (following := (yield from reader.take(tags.key, tags.call_end))) == tags.key:
        written = yield from reader.word(tags.key_end, "\n")
        return True, written is None or tags.read_key(written) not in keys
    if following:
        is_sure = not tags.after_call or (yield from reader.take(*tags.after_call)) or not (yield from reader.peek())
        return True, bool(is_sure)
    is_cut_short = reader.has_ended and reader.may_begin((tags.key, tags.call_end), reader.at)
    return is_cut_short, False
