"""Writes each image's requirements from pyproject.toml, so that they can be installed before any source is copied."""

import re
import tomllib
from pathlib import Path


def name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
cuda = project["dependencies"] + extras["all"]
cpu = [line for line in cuda if name(line) not in map(name, extras["cuda"])]
scheduler = [line for line in cpu if name(line) != "torch"]
# The release that the tests run on.
torch = [line for line in Path("constraints.txt").read_text().splitlines() if name(line) == "torch"]

for image, lines in {"scheduler": scheduler, "cpu": cpu, "cuda": cuda, "torch": torch}.items():
    Path(f"{image}.txt").write_text("".join(f"{line}\n" for line in lines))
