"""Reads deploy/Dockerfile, and follows a stage's steps in a folder, with a virtual environment for the base image."""

import json
import os
import shlex
import shutil
import subprocess
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCKERFILE = ROOT / "deploy/Dockerfile"


def steps(stage):
    """The (instruction, text) pairs of a stage, after those that it inherits."""
    lines = [line for line in DOCKERFILE.read_text().splitlines() if line and not line.startswith("#")]
    stages = {}
    for line in "\n".join(lines).replace("\\\n", " ").splitlines():
        instruction, text = line.split(maxsplit=1)
        if instruction == "FROM":
            parent, _, name = text.split()
            current = stages[name] = list(stages.get(parent, []))
        else:
            current.append((instruction, text))
    return stages[stage]


def last(stage, instruction):
    return dict(steps(stage))[instruction]


def variables(stage, kind="ENV"):
    return dict(pair.split("=", 1) for name, text in steps(stage) if name == kind for pair in shlex.split(text))


def health_check(stage):
    return json.loads(last(stage, "HEALTHCHECK").partition("CMD")[2])


class Build:
    """Steps that call apt-get are left out: they change the system, and need root."""

    def __init__(self, folder, overrides):
        self._folder = folder
        self._overrides = overrides

    def environment(self, stage):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        return inherited | {"PATH": f"{self._folder / f'{stage}-python/bin'}:{os.defpath}"}

    def stage(self, stage):
        """Returns the stage's working folder."""
        if (work := self._folder / stage).exists():
            return work
        work.mkdir()
        runs = [text for name, text in steps(stage) if name == "RUN"]
        venv.create(self._folder / f"{stage}-python", symlinks=True, with_pip=any("pip " in text for text in runs))
        environment = self.environment(stage) | variables(stage, "ARG") | self._overrides
        for instruction, text in steps(stage):
            if instruction == "COPY":
                self._copy(text.split(), work)
            elif instruction == "RUN" and not text.startswith("apt-get"):
                done = subprocess.run(text, shell=True, cwd=work, env=environment, capture_output=True, text=True)
                assert done.returncode == 0, f"{text}\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
        return work

    def _copy(self, words, work):
        *sources, target = words
        if (origin := sources[0].removeprefix("--from=")) != sources[0]:
            paths = [self.stage(origin) / Path(source).relative_to(last(origin, "WORKDIR")) for source in sources[1:]]
        else:
            paths = [ROOT / source for source in sources]
        for path in paths:
            if path.is_dir():
                built = shutil.ignore_patterns("__pycache__", "*.so")
                shutil.copytree(path, work / target, symlinks=True, ignore=built)
            else:
                shutil.copy(path, work / target)
