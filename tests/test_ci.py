"""What CI promises: that it skips only what it lists, and compiles with the Triton that users get."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

TRITON_OF_TORCH = {"2.13.0": "3.7.1"}
"""What torch's CUDA wheel requires. Its CPU wheel, which CI may have, does not say."""


def test_triton_is_pinned_to_what_the_pinned_torch_brings():
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)
    assert pins["triton"] == TRITON_OF_TORCH[pins["torch"]]


@pytest.mark.parametrize(
    ("flags", "ending"),
    [([], "3 skipped"), (["--strict-skips"], "1 failed, 1 skipped, 1 error")],
    ids=["lax", "strict"],
)
def test_only_a_listed_skip_passes(tmp_path, flags, ending):
    (folder := tmp_path / "tests/kernels/cuda").mkdir(parents=True)
    (folder / "test_module.py").write_text("import pytest\npytest.importorskip('never_installed')\n")
    (folder / "test_two.py").write_text(
        "import pytest\n"
        "def test_listed(): pytest.skip('needs an NVIDIA GPU')\n"
        "def test_other(): pytest.skip('needs a program')\n"
    )
    options = ["--disable-plugin-autoload", "--continue-on-collection-errors", "-p", "skips", "-q", *flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout.splitlines()[-1].partition(" in ")[0]) == (len(flags), ending)
