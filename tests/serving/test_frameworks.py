"""Agent frameworks on their default settings, with a real model. Run them with `scripts/test -m large`."""

import os
import signal
import threading

import pytest

from phalanx.bench.deployment import Deployment
from tests.models import GRANITE

pytestmark = [pytest.mark.large, pytest.mark.timeout(900)]
QUESTION, INSTRUCTIONS = "What is the weather in Paris right now?", "You are a helpful assistant."


@pytest.fixture(scope="module")
def server():
    with Deployment() as deployment:
        # The frameworks send no seed, and a model of this size does not always call a tool when it samples.
        greedy = "--override-generation-config", '{"temperature": 0}'
        server = deployment.serve(GRANITE, "-tp", 2, "--served-model-name", "granite", "--max-model-len", "4k", *greedy)
        server.wait_serving()
        yield server


def with_agents(get_weather):
    from agents import Agent, Runner, function_tool, set_tracing_disabled

    # It would send traces to OpenAI.
    set_tracing_disabled(True)
    agent = Agent(name="Helper", instructions=INSTRUCTIONS, model="granite", tools=[function_tool(get_weather)])
    return Runner.run_sync(agent, QUESTION).final_output


def with_pydantic_ai(get_weather):
    from pydantic_ai import Agent

    return Agent("openai:granite", instructions=INSTRUCTIONS, tools=[get_weather]).run_sync(QUESTION).output


def with_langchain(get_weather):
    from langchain.agents import create_agent

    agent = create_agent("openai:granite", [get_weather], system_prompt=INSTRUCTIONS)
    return agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})["messages"][-1].text


def with_anthropic(get_weather):
    import anthropic

    messages, tools = [{"role": "user", "content": QUESTION}], [anthropic.beta_tool(get_weather)]
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="granite", max_tokens=200, messages=messages, tools=tools
    )
    return runner.until_done().content[0].text


@pytest.mark.parametrize("run", [with_agents, with_pydantic_ai, with_langchain, with_anthropic])
def test_a_loop_of_tool_calls_finishes_with_a_shard_killed_in_it(server, run, monkeypatch):
    url, asked = f"http://{server.address('http')}", []
    for name, value in {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url, "NO_PROXY": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "none")
    epoch, worker = server.wait_serving()["epoch"], server.worker(1)

    def kill_in_the_reply(generated):
        server.wait_status(lambda status: status["generated_tokens"] > generated + 2, "the second reply")
        os.kill(worker, signal.SIGKILL)

    def get_weather(city: str) -> str:
        """Get the current weather in a city.

        Args:
            city: The name of the city.
        """
        if not asked:
            threading.Thread(target=kill_in_the_reply, args=[server.status()["generated_tokens"]], daemon=True).start()
        asked.append(city)
        return "It is sunny, and 23 degrees."

    answer = run(get_weather)
    assert (asked, "23" in answer) == (["Paris"], True), answer
    assert server.logged(lifecycle="resume", epoch=epoch + 1)["streams"] == 1
