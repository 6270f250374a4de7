"""A task of several tool calls, on real weights. Run it with `scripts/test -m large`.

SmolLM3's template has no place for earlier calls. The model copies the form in which it is shown them, so its second
call is read as a call only if the first was written in the format that we parse.
"""

import json

import pytest

from tests.commands import serving
from tests.scheduler.api.http.calls import sdk

pytestmark = [pytest.mark.large, pytest.mark.timeout(1800)]
MODEL = "HuggingFaceTB/SmolLM3-3B"
TASK = "Where is Ada's parcel? Find her customer id, then her order id, then track the order. Call one tool at a time."
STEPS = [
    # The tool, what it does, its one argument, and its result. Each argument is the result of the step before.
    ("find_customer", "Gives the id of a customer.", {"name": "Ada"}, {"customer_id": "C417"}),
    ("find_order", "Gives the id of a customer's order.", {"customer_id": "C417"}, {"order_id": "K962"}),
    ("track_order", "Says where an order is.", {"order_id": "K962"}, {"city": "Lisbon"}),
]


def describe(name, description, arguments, _):
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}, "required": [*arguments]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def test_smollm3_finishes_a_task_of_three_calls():
    messages, tools = [{"role": "user", "content": TASK}], [describe(*step) for step in STEPS]
    options = {"model": MODEL, "tools": tools, "temperature": 0, "max_tokens": 120, "reasoning_effort": "none"}
    # Left to itself, the model makes all three calls at once, with ids that it invents.
    options["parallel_tool_calls"] = False
    with serving(MODEL, "--max-model-len", "2k") as server:
        chat = sdk(server).with_options(timeout=900).chat.completions
        for name, _, arguments, result in STEPS:
            reply = chat.create(messages=messages, **options).choices[0].message
            made = [(call.function.name, json.loads(call.function.arguments)) for call in reply.tool_calls or ()]
            assert made == [(name, arguments)], reply
            answer = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": json.dumps(result)}
            messages += [reply.to_dict(), answer]
        last = chat.create(messages=messages, **options).choices[0]
    assert (last.finish_reason, "Lisbon" in last.message.content) == ("stop", True), last
