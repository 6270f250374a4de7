"""On every route, a stream adds up to the whole reply, however the reply is cut into tokens and deltas."""

import json
import random
import re
from array import array
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from phalanx.scheduler.api.http.anthropic.reply import MessagesReply
from phalanx.scheduler.api.http.openai.replies import ChatReply
from phalanx.scheduler.api.http.openai.requests import ChatRequest
from phalanx.scheduler.api.http.responses.reply import ResponsesReply
from phalanx.scheduler.api.http.responses.tools import Offer
from phalanx.scheduler.engine.engine import Token
from phalanx.scheduler.frontend.output import Output
from phalanx.scheduler.request import Limits, new_request
from phalanx.scheduler.sampling import Sampling
from phalanx.scheduler.text.conversation import Tool
from phalanx.scheduler.text.replies.reader import ReplyReader
from phalanx.scheduler.text.replies.reasoning import HARMONY, THINK, THOUGHT_CHANNEL
from phalanx.scheduler.text.tokenizer import Tokenizer
from phalanx.scheduler.text.tools import FORMATS
from tests.scheduler.api.http.calls import CHAT, named_events
from tests.scheduler.text.replies import SAMPLES, TOOLS
from tests.scheduler.text.test_tools import cuts, parser_of

MARKERS = {marker for found in (*FORMATS.values(), THINK, THOUGHT_CHANNEL, HARMONY) for marker in found.markers}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    pretrained = PreTrainedTokenizerFast.from_pretrained(tiny)
    pretrained.add_tokens([AddedToken(marker, special=True) for marker in sorted(MARKERS)], special_tokens=True)
    return Tokenizer(pretrained)


def join_chat(text):
    message, calls = {"content": "", "reasoning": ""}, {}
    for (choice,) in (json.loads(line[6:])["choices"] for line in text.split("\n\n")[:-2]):
        for key in message:
            message[key] += choice["delta"].get(key) or ""
        for call in choice["delta"].get("tool_calls", ()):
            first = calls.setdefault(call.pop("index"), call)
            first["function"]["arguments"] += call["function"]["arguments"] * (first is not call)
    return message["content"], message["reasoning"], list(calls.values()), choice["finish_reason"]


def whole_chat(body):
    message = (choice := body["choices"][0])["message"]
    return message["content"] or "", message["reasoning"] or "", message.get("tool_calls", []), choice["finish_reason"]


def join_responses(text):
    *events, last = named_events(text.encode())
    assert [event["sequence_number"] for event in (*events, last)] == list(range(len(events) + 1))
    for place, item in enumerate(last["response"]["output"]):
        deltas = (e["delta"] for e in events if e["type"].endswith(".delta") and e["output_index"] == place)
        assert "".join(deltas) == (item["arguments"] if "call_id" in item else item["content"][0]["text"])
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == last["response"]["output"]
    return whole_responses(last["response"])


def whole_responses(body):
    return body["output"], body["status"], body["usage"]


def join_messages(text):
    start, *events, end, _ = named_events(text.encode())
    blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
    for place, block in enumerate(blocks):
        deltas = [
            [*e["delta"].values()][1] for e in events if e["type"] == "content_block_delta" and e["index"] == place
        ]
        if block["type"] != "tool_use":
            block[block["type"]] += "".join(deltas)
            continue
        try:
            block["input"] = json.loads("".join(deltas))
        except ValueError:
            block["input"] = {"INVALID_JSON": "".join(deltas)}
    return start["message"] | end["delta"] | {"content": blocks, "usage": end["usage"]}


OFFERS = [Offer(Tool(name), "function", name) for name in TOOLS]
ROUTES = {
    "chat": (lambda call, on: ChatReply(call, ChatRequest(messages=CHAT, stream=on), "m", None), join_chat, whole_chat),
    "responses": (lambda call, on: ResponsesReply(call, on, "m", OFFERS, {}, 0), join_responses, whole_responses),
    "messages": (lambda call, on: MessagesReply(call, on, "m"), join_messages, dict),
}


def without_ids(value):
    return re.sub(r"(call|rs|msg|fc)_[0-9a-f]{24}", "ID", json.dumps(value))


@pytest.mark.parametrize("route", ROUTES)
def test_streamed_and_whole_replies_agree(tokenizer, route):
    rng, (new_reply, join, whole) = random.Random(0), ROUTES[route]
    request = new_request("id", [1], Sampling(), Limits(9999, tokenizer.vocab_size, frozenset()))
    call = SimpleNamespace(id="id", weights_id="w", requests=[request], outputs=[Output(0, request, tokenizer, None)])
    for sample in SAMPLES * 8:
        # A marker is one token, or is spelt out. Some replies are cut short.
        token_ids = array("i", (i for piece in cuts(sample.reply, rng) for i in tokenizer.encode(piece)))
        tokens = [Token(token_id, None, "") for token_id in token_ids[: rng.choice([None, rng.randrange(1, 150)])]]
        tokens.append(
            Token(256, None, "stop") if len(tokens) == len(token_ids) else tokens.pop()._replace(finish_reason="length")
        )
        parser = parser_of(sample.tools, sample.reasoning, sample.tail)
        streamed, kept = (
            Output(0, request, tokenizer, ReplyReader(parser, TOOLS, streams=True), MARKERS) for _ in range(2)
        )
        reply, text, chance = new_reply(call, True), "", rng.choice([1, 0.3, 0.02])
        for token in tokens:
            kept.add(token)
            if streamed.add(token) or rng.random() < chance:
                text += reply.events(streamed.take())
        expected = whole(json.loads(new_reply(call, False).whole([kept.take()])))
        assert without_ids(join(text + reply.last_event())) == without_ids(expected)
