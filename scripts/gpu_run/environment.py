"""The variables that steps run with."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

REHEARSAL_VARIABLE = "PHALANX_TEST_REHEARSAL"

_NEEDED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TZ|CC|CXX|CPATH|C_INCLUDE_PATH|LIBRARY_PATH|VIRTUAL_ENV|CONDA_PREFIX|XDG_CACHE_HOME"
    r"|PHALANX_KERNEL_CACHE|PYTEST_ADDOPTS|PYTHON.*|(LC|LD|CUDA|CUBLAS|NVIDIA|NCCL|GLOO|TRITON|TORCH|PYTORCH)_.*"
)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH")


def step_environment(inherited: Mapping[str, str], import_paths: Sequence[Path]) -> dict[str, str]:
    """Only what they need. The output is meant for bug reports, and a step cannot print a secret that it never had.

    This also keeps a user's PHALANX_* settings from changing the servers under test.
    """
    kept = {name: value for name, value in inherited.items() if _NEEDED.fullmatch(name) and not _SECRET.search(name)}
    paths = [*map(str, import_paths), *filter(None, [kept.get("PYTHONPATH")])]
    return kept | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
