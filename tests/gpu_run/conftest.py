import contextlib
import importlib
import json
import os
import platform
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

_TORCH = """
from types import SimpleNamespace as Names
__version__, version = "2.11.0", Names(cuda="13.0")
gpu = Names(name="Made-up GPU", major=9, minor=0, total_memory={gib} << 30)
cuda = Names(is_available=lambda: {gib} > 0, device_count=lambda: 1, get_device_properties=lambda index: gpu)
"""


_BENCHMARK = """
import sys
print("Result: given", *[word for word in sys.argv[1:] if "/" not in word])
if sys.argv[1] == "--output-json":
    open(sys.argv[2], "w").close()
"""


class Toy:
    """A bundle with the real runner, whose machine, doctor, benchmark and tests a test makes up."""

    def __init__(self, folder):
        self.folder, self.source, self.output = folder, folder / "source", folder / "output"
        shutil.copytree(ROOT / "scripts", self.source / "scripts")
        shutil.copy(ROOT / "scripts/gpu_run/run", folder)
        self.want_python(f"{sys.version_info[0]}.{sys.version_info[1]} on {platform.machine()}")
        self.write("pyproject.toml", '[project]\ndependencies = []\n[tool.pytest.ini_options]\nmarkers = ["gpu"]')
        self.write("phalanx/__init__.py", "")
        self.write("phalanx/__main__.py", "import sys; print('asked for', *sys.argv[1:])")
        self.set_machine(usable_gib=80, listed=True)
        path = f"{self.source / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self.environment = {"PATH": path, "PYTHON": sys.executable, "TMPDIR": str(folder)}
        # The suite's other plugins take seconds to load, in each of many processes.
        self.environment["PYTEST_ADDOPTS"] = "--disable-plugin-autoload"

    def want_python(self, which):
        (self.folder / "bundle.json").write_text(json.dumps({"source": "made up", "python": which}))

    def set_machine(self, usable_gib, listed):
        self.write("torch.py", _TORCH.format(gib=usable_gib))
        self.write("bin/nvidia-smi", "#!/bin/sh\n" + ("echo Made-up GPU" if listed else "exit 6")).chmod(0o755)

    def write(self, name, text):
        (path := self.source / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text) + "\n")
        return path

    def add_test(self, name, *bodies):
        tests = [f"def test_{n}():\n{textwrap.indent(textwrap.dedent(b), '    ')}\n" for n, b in enumerate(bodies)]
        imports = "import os, pathlib, pytest, signal, subprocess, time\npytestmark = pytest.mark.gpu\n"
        self.write(f"tests/{name}.py", imports + "".join(tests))

    def add_first_stage(self, body, faults="pass"):
        """`body` is the test of each model, and sees its name as `case`."""
        imports = "import os, pytest, signal, time\npytestmark = pytest.mark.gpu\n"
        cases = '@pytest.mark.parametrize("case", ["dense", "fp8-experts", "hybrid", "latent"])\n'
        body = textwrap.indent(textwrap.dedent(body), "    ")
        self.write("tests/gpu/test_models.py", f"{imports}{cases}def test_matches_transformers(case):\n{body}")
        self.add_test("gpu/test_pauses", faults)
        self.write("benchmarks/gpu.py", _BENCHMARK)

    def run(self, *arguments, program="run"):
        command = [self.folder / program, *map(str, arguments)]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=120)

    @contextlib.contextmanager
    def start(self, stage):
        command = [self.folder / "run", str(stage), self.output]
        with subprocess.Popen(command, env=self.environment, stdout=subprocess.PIPE) as process:
            try:
                yield process
            finally:
                process.terminate()

    def read(self, name):
        return (self.output / name).read_text() if (self.output / name).exists() else ""


@pytest.fixture
def toy(tmp_path):
    return Toy(tmp_path)


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda name: importlib.import_module(f"gpu_run.{name}")
