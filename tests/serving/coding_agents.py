"""One coding agent's turn, with its recipe from docs/agents.md, against a scripted model that loses a shard in it.

test_coding_agents.py runs this in a network namespace that has only loopback. So the recipes' port is free, and the
agent can reach nothing but our server.
"""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from phalanx.bench.faults.injection import FaultyDeployment
from tests.scheduler.api.http.scripted import THOUGHT, calling, save_scripted

MANUAL = (Path(__file__).parents[2] / "docs/agents.md").read_text()
NOTE, ANSWER, KEY = "The fruit is a quince.", ["It is", " a quince."], "dummy"
PATCH = "*** Begin Patch\n*** Add File: new.txt\n+ripe\n*** End Patch\n"


class Agent(NamedTuple):
    section: str
    recipe_file: str
    command: str
    calls: list[tuple[str, dict, str]]
    """The name and arguments of each call that the model makes, and a text that its result must have."""
    model: str = "coder"


CODEX = "codex exec --skip-git-repo-check"
GET_GOAL = "goals.get_goal", {}, '"goal"'
AGENTS = {
    "codex": Agent(
        "Codex CLI", ".codex/config.toml", CODEX, [("exec_command", {"cmd": "cat note.txt"}, NOTE), GET_GOAL]
    ),
    # Only a model that Codex knows by name is offered its tool search and its free-form tool for patches.
    "codex-known-model": Agent(
        "Codex CLI",
        ".codex/config.toml",
        f"{CODEX} --model gpt-5.5 --sandbox workspace-write",
        [
            ("tool_search", {"query": "get_goal"}, "goals.get_goal"),
            GET_GOAL,
            ("apply_patch", {"input": PATCH}, "A new.txt"),
        ],
        "gpt-5.5",
    ),
    "claude-code": Agent(
        "Claude Code",
        "recipe.sh",
        ". ~/recipe.sh; claude --disallowedTools WebSearch --print",
        [
            ("Read", {"file_path": "note.txt"}, NOTE),
            ("ToolSearch", {"query": "select:CronList"}, "CronList can now"),
            ("CronList", {}, "No "),
        ],
    ),
    "opencode": Agent(
        "opencode",
        ".config/opencode/opencode.json",
        "OPENCODE_DISABLE_MODELS_FETCH=1 OPENCODE_DISABLE_LSP_DOWNLOAD=1 opencode run --title Fruit",
        [("read", {"filePath": "note.txt"}, NOTE)],
    ),
}
# The server tries a template with tool results of its own, whose ids are shorter than those of a model's calls.
TEMPLATE = """{% for m in messages %}{{ m | tojson }}{{ tools | tojson if loop.first }}{% endfor %}
{#- <tool_call> </think> #}
{%- set results = namespace(count=0) %}
{%- for m in messages if m.role == 'tool' and m.tool_call_id | length > 20 %}
{%- if WANTED[loop.index0] not in m.content %}{{ raise_exception(m.content | tojson) }}{% endif %}
{%- set results.count = loop.index %}
{%- endfor %}{% if add_generation_prompt %}<cue{{ results.count }}>{% endif %}"""


def save_model(folder, agent):
    """The template refuses a result that is wrong, and otherwise cues the next call, or at last the answer."""
    replies = [calling(name, arguments) for name, arguments, _ in agent.calls] + [[*ANSWER, "<end>"]]
    replies[0] = THOUGHT + replies[0]
    template = TEMPLATE.replace("WANTED", json.dumps([wanted for *_, wanted in agent.calls]))
    scripts = [[f"<cue{index}>", *reply] for index, reply in enumerate(replies)]
    save_scripted(folder, scripts, template, max_position_embeddings=131072)


def run_turn(agent, programs, home, question):
    """With an empty environment and a new home folder, so that nothing of the user's is read or changed."""
    recipe = re.search(rf"^## {agent.section}\n.*?```\w+\n(.*?)```", MANUAL, re.DOTALL | re.MULTILINE)[1]
    for name, text in {agent.recipe_file: recipe, "work/note.txt": NOTE}.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    environment = {"HOME": str(home), "PATH": programs, "PHALANX_API_KEY": KEY}
    command = ["bash", "-c", f'{agent.command} "$0"', question]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 400}
    turn = subprocess.run(command, cwd=home / "work", env=environment, **options)
    assert turn.returncode == 0 and turn.stdout.strip().endswith("".join(ANSWER)), turn.stdout + turn.stderr[-3000:]


def finished(server):
    return [line for line in server.log(outcome="ok") if line.get("prompt_tokens")]


def main(name, programs, folder):
    assert [interface for _, interface in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    save_model(folder / "model", agent := AGENTS[name])
    with FaultyDeployment() as deployment:
        deployment.environment["PHALANX_API_KEY"] = KEY
        flags = "--port", 8000, "--served-model-name", agent.model, "--max-model-len", 131072
        server = deployment.serve(folder / "model", "-tp", 2, "--device", "cpu", *flags)
        server.wait_serving()
        deployment.inject("kill", 1, at="decode")
        run_turn(agent, programs, folder / "home", "Which fruit is in note.txt?")
        assert server.logged(lifecycle="resume", epoch=2)["streams"] == 1
        requests = finished(server)
        assert len(requests) == len(agent.calls) + 1, requests
        if name == "claude-code":
            # Another question gives another billing line, which must not spoil the prefix.
            run_turn(agent, programs, folder / "home", "Name the fruit that my note mentions.")
            first = finished(server)[len(requests)]
            print(first["cached_tokens"], "of", first["prompt_tokens"], "tokens of a new conversation were cached")
            assert first["cached_tokens"] > 0.7 * first["prompt_tokens"]


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
