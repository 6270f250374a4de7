"""Prints the versions that matter, and then a line of JSON. It has a process of its own, since a driver can hang it."""

import json
import platform
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

_ALSO_SHOWN = ("triton", "cuda-bindings", "nvidia-nccl", "nvidia-cuda-nvrtc")


def unmet_requirements() -> list[str]:
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    unmet = []
    for requirement in map(Requirement, [*project["dependencies"], "pytest", "pytest-timeout"]):
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            unmet.append(f"{requirement} is not installed")
            continue
        print(requirement.name, version)
        if not requirement.specifier.contains(version, prereleases=True):
            unmet.append(f"{requirement} is needed, and {version} is installed")
    return unmet


def main() -> None:
    print(f"Python {platform.python_version()} at {sys.executable}, on {platform.platform()}")
    unmet = unmet_requirements()
    for name, version in sorted({(package.name or "", package.version) for package in metadata.distributions()}):
        if name.startswith(_ALSO_SHOWN):
            print(name, version)

    import torch

    print(f"torch {torch.__version__} is built for CUDA {torch.version.cuda}")
    memories_gib = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        memories_gib.append(gpu.total_memory / 2**30)
        print(f"GPU {index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {memories_gib[-1]:.1f} GiB")
    print(json.dumps({"memories_gib": memories_gib, "unmet": unmet}))


if __name__ == "__main__":
    main()
