"""Thought, its budget and strict tools over each API, on a model that follows a script."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from phalanx import LLM, SamplingParams
from phalanx.errors import InvalidRequestError
from tests.commands import phalanx, serving
from tests.scheduler.api.http.calls import CHAT, CHATS, COMPLETIONS, ask, sdk
from tests.scheduler.api.http.scripted import save_scripted

SCRIPTS = [
    ["<ask>", "<think>", "It wants", " a sum.", "</think>", "\n\n", "It is", " three.", "<end>"],
    ["First one idea.", " Then another.", "</think>", "\n\n", "It is", " three.", "<end>"],
    ["Round", " and", " round", " it goes.", "Round"],
    ["<tools>", "<tool_call>", '\n{"name": "weather"', ', "arguments": {"unit": "kelvin"}', "}\n</tool_call>", "<end>"],
]
TEMPLATE = (
    "{# <tool_call> #}{% for m in messages %}"
    # As Qwen3's does, it puts an empty thought before the last message.
    "{{ '<think>\\n\\n</think>\\n\\n' if m.role == 'assistant' and loop.last }}{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<tools>' if 'weather' in messages[0].content else '<ask>' }}{% endif %}"
)
THOUGHT, ANSWER = "It wants a sum.", "It is three."
BEGUN = [*CHAT, {"role": "assistant", "content": "<think>First one idea."}]
ENDLESS = [*CHAT, {"role": "assistant", "content": "<think>Round"}]
UNITS = {"properties": {"unit": {"enum": ["celsius"]}}, "required": ["unit"], "additionalProperties": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_scripted(folder := tmp_path_factory.mktemp("thinker"), SCRIPTS, TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--max-logprobs", 3) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


def over_http(server, messages, **fields):
    """The thought and the answer, which a stream must agree on."""
    options = {"model": "", "messages": messages, "temperature": 0, "extra_body": {**fields, "model": None}}
    whole = sdk(server).chat.completions.create(**options).choices[0].message
    deltas = [chunk.choices[0].delta.to_dict() for chunk in sdk(server).chat.completions.create(**options, stream=True)]
    streamed = tuple("".join(delta.get(name) or "" for delta in deltas) for name in ("reasoning", "content"))
    assert streamed == (whole.reasoning or "", whole.content or "")
    return streamed


CASES = [
    (CHAT, {}, (THOUGHT, ANSWER)),
    (CHAT, {"stop": ["wants", "\n", "think"]}, (THOUGHT, ANSWER)),
    (CHAT, {"stop": ["wants", " thr"]}, (THOUGHT, "It is")),
    (CHAT, {"max_tokens": 2}, ("It wants", "")),
    ([{"role": "user", "content": "<think>"}], {}, (THOUGHT, ANSWER)),
    (BEGUN, {}, (" Then another.", ANSWER)),
    (CHAT, {"thinking_token_budget": 0}, ("", ANSWER)),
    (CHAT, {"thinking_token_budget": 1}, ("It wants", ANSWER)),
    (CHAT, {"thinking_token_budget": 3}, (THOUGHT, ANSWER)),
    (CHAT, {"thinking_token_budget": -1}, (THOUGHT, ANSWER)),
    (ENDLESS, {"thinking_token_budget": 5}, (" and round it goes.Round and", ANSWER)),
]


def continuing(messages):
    return {"continue_final_message": True, "add_generation_prompt": False} if len(messages) > 1 else {}


@pytest.mark.parametrize(("messages", "fields", "expected"), CASES)
def test_thought_and_answer_over_http_and_grpc(server, client, messages, fields, expected):
    assert over_http(server, messages, **fields, **continuing(messages)) == expected
    reply = client.generate(messages, temperature=0, **fields, **continuing(messages))
    assert (reply.reasoning, reply.text) == expected


@pytest.mark.slow
def test_thought_and_answer_from_llm(model):
    with LLM(model, device="cpu") as llm:
        for messages, fields, expected in CASES:
            params = SamplingParams(**{"temperature": 0, "max_tokens": 99, **fields})
            (output,) = llm.chat(messages, params, use_tqdm=False, **continuing(messages))[0].outputs
            assert (output.reasoning or "", output.text) == expected
        template, greedy = "{{ messages[-1].content }}", SamplingParams(temperature=0)
        (own,) = llm.chat(BEGUN, greedy, False, chat_template=template, **continuing(BEGUN))[0].outputs
        assert (own.reasoning, own.text) == (" Then another.", ANSWER)
        (plain,) = llm.generate("<ask>", SamplingParams(temperature=0), use_tqdm=False)[0].outputs
        assert (plain.reasoning, plain.text) == (None, f"<think>{THOUGHT}</think>\n\n{ANSWER}")


def test_a_continued_thought_is_the_prompts_only_one_and_is_echoed_as_thought(server, client):
    assert client.detokenize(client.tokenize(BEGUN, continue_final_message=True)).text == "Hi<think>First one idea."
    assert over_http(server, BEGUN, echo=True, **continuing(BEGUN)) == ("First one idea. Then another.", ANSWER)
    assert over_http(server, BEGUN, guided_choice=["3"], **continuing(BEGUN)) == (" Then another.", "3")


def test_the_commands_lose_no_thought(server, tmp_path):
    flags = "--address", server.address("grpc"), "--temperature", 0
    for run in (phalanx("generate", "--chat", "Hi", *flags), phalanx("chat", *flags, input="Hi\n")):
        assert (run.stderr.strip(), run.stdout) == (THOUGHT, f"{ANSWER}\n")
    lines = json.dumps({"messages": CHAT, "thinking_token_budget": 1})
    result = json.loads(phalanx("generate", "-i", "-", *flags, input=lines).stdout)
    assert (result["reasoning"], result["text"]) == ("It wants", ANSWER)


@pytest.mark.slow
def test_the_flag_leaves_thought_in_the_text_where_a_budget_still_closes_it(model):
    with serving(model, "--reasoning-parser", "none") as server, server.client() as client:
        assert over_http(server, CHAT) == ("", f"<think>{THOUGHT}</think>\n\n{ANSWER}")
        assert over_http(server, CHAT, stop="wants") == ("", "<think>It ")
        assert over_http(server, CHAT, thinking_token_budget=1) == ("", f"<think>It wants\n</think>\n\n{ANSWER}")
        assert client.generate(CHAT, temperature=0).reasoning == ""
        assert client.generate(CHAT, temperature=0, separate_reasoning=True).reasoning == THOUGHT


def test_a_budget_holds_for_each_plain_prompt(server):
    body = {"prompt": ["<ask>", "<think>Round", "Round"], "thinking_token_budget": 1, "temperature": 0, "max_tokens": 6}
    texts = [choice["text"] for choice in ask(server, COMPLETIONS, body)[1]["choices"]]
    closed = "\n</think>\n\nIt is"
    assert texts == [f"<think>It wants{closed}", f" and{closed} three.", " and round it goes.Round and round"]


@pytest.mark.parametrize("more", [{}, {"choice": ["3", "4"]}, {"bad_words": ["x"]}])
def test_a_budget_gives_the_same_tokens_alone_in_a_batch_and_resumed(client, more):
    options = {"continue_final_message": True, "temperature": 12, "max_tokens": 30, **more}

    def run(seed, **rest):
        return list(client.generate(ENDLESS, seed=seed, thinking_token_budget=seed, **options, **rest).token_ids)

    alone, closing = [run(seed) for seed in range(12)], client.tokenize("\n</think>\n\n")
    assert sum(tokens[seed : seed + 3] == closing for seed, tokens in enumerate(alone)) >= 9
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(run, range(12))) == alone
    for count in range(1, len(whole := alone[6])):
        assert run(6, resume_token_ids=whole[:count]) == whole[count:]


def test_guesses_stop_at_the_budget(server, client):
    before, cycle = server.status()["speculation"]["accepted_tokens"], client.tokenize(" and round it goes.Round")
    for budget in range(100, 109):
        reply = client.generate(ENDLESS, continue_final_message=True, temperature=0, thinking_token_budget=budget)
        assert reply.token_ids[:-1] == (cycle * 30)[:budget] + client.tokenize(f"\n</think>\n\n{ANSWER}")
    assert server.status()["speculation"]["accepted_tokens"] > before + 100


def weather(strict):
    return {"type": "function", "function": {"name": "weather", "parameters": UNITS, "strict": strict}}


@pytest.mark.parametrize(("strict", "unit"), [(False, "kelvin"), (True, "celsius")])
def test_a_strict_tool_among_150_is_held_to_its_schema(server, client, strict, unit):
    others = [{"type": "function", "function": {"name": f"t{i}", "strict": strict}} for i in range(149)]
    options = {"tools": [*others, weather(strict)], "temperature": 0, "max_tokens": 60}
    (call,) = ask(server, CHATS, {"messages": CHAT, **options})[1]["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"unit": unit}
    parts = list(client.stream(CHAT, stream_tool_calls=True, **options))
    assert json.loads("".join(call.arguments for part in parts for call in part.tool_calls)) == {"unit": unit}
    whole = [token_id for part in parts for token_id in part.token_ids]
    for count in range(1, len(whole), 4):
        assert client.generate(CHAT, resume_token_ids=whole[:count], **options).token_ids == whole[count:]
    (forced,) = client.generate(CHAT, tool_choice="required", parallel_tool_calls=False, **options).tool_calls
    assert json.loads(forced.arguments) == ({"unit": "celsius"} if forced.name == "weather" else {})


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHATS, {"logprobs": True, "top_logprobs": 4}, "top_logprobs"),
        (COMPLETIONS, {"logprobs": 4}, "logprobs"),
        (COMPLETIONS, {"prompt_logprobs": 4}, "prompt_logprobs"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (CHATS, {"thinking_token_budget": -2}, "thinking_token_budget"),
        (CHATS, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
        (CHATS, {"guided_regex": "("}, "guided_regex"),
        (CHATS, {"stop": [""]}, "stop"),
        (CHATS, {"bad_words": [" "]}, "bad_words"),
        (CHATS, {"tools": [weather(True)] * 1025}, "tools"),
    ],
)
def test_a_refusal_names_its_field(server, path, fields, param):
    status, reply = ask(server, path, {"prompt": "a", "messages": CHAT, **fields})
    assert (status, reply["error"]["param"]) == (400, param)


def test_max_logprobs_is_enforced_over_grpc(client):
    assert len(client.generate("a", logprobs=3, max_tokens=1).logprobs[0].top_token_ids) == 3
    with pytest.raises(InvalidRequestError, match=r"logprobs is 4; it must be at most 3, .* --max-logprobs"):
        client.generate("a", logprobs=4)


@pytest.mark.slow
def test_a_budget_holds_through_a_recovery(server, client):
    """It is the last of the file, since it kills the worker of the server that the others share."""
    options = {"continue_final_message": True, "temperature": 5, "seed": 1, "thinking_token_budget": 5000}
    undisturbed, worker, token_ids = client.generate(ENDLESS, **options), server.worker(0), []
    for index, part in enumerate(client.stream(ENDLESS, **options)):
        if index == 0:
            os.kill(worker, signal.SIGKILL)
        token_ids += part.token_ids
    assert server.logged(lifecycle="resume", epoch=2)["streams"] == 1
    assert token_ids == undisturbed.token_ids and undisturbed.text == ANSWER and len(token_ids) == 5006
