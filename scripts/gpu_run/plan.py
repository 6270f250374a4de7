"""Which steps there are, and the stage of each."""

import ast
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpu_run.machine import Machine
from gpu_run.runner import Step

STAGES = {
    1: "four served models against transformers, real faults with their pauses, and speed",
    2: "the rest of the benchmark, and a model with experts",
    3: "the sanitizers, two shards, and every other served test",
    4: "each kernel and each candidate against the reference",
}

Round = list[Step]
"""Steps that share the machine. A step that takes timings has a round to itself."""

MODEL_TESTS, FAULT_TESTS = "tests/gpu/test_models.py", "tests/gpu/test_pauses.py"
MODELS = ("dense", "fp8-experts", "hybrid", "latent")
"""The cases of `MODEL_TESTS`. Each is a step, so that they compile side by side."""

# Shares of a stage's time. A benchmark that comes last gets what the other steps leave.
_MODELS_SHARE, _AHEAD_SHARE, _FAULTS_SHARE, _DENSE_BENCHMARK_SHARE = 0.45, 0.35, 0.15, 0.7
_WHOLE_MODEL_GIB, _COMPILE_AHEAD_GIB = 22, 70


def gpu_test_files(root: Path) -> list[str]:
    """Read and not imported, so that a file whose import fails or hangs is still one step among the others."""
    return sorted(str(path.relative_to(root)) for path in root.glob("tests/**/test_*.py") if _has_gpu_mark(path))


def pytest_steps(
    python: str, files: Sequence[str], arguments: Sequence[str] = (), limit_s: float = math.inf
) -> list[Step]:
    """Each file has a process, so a test that poisons its CUDA context spoils no other file."""
    options = ["-m", "gpu", "-q", "-rN", "--tb=short", "--durations=3", "-p", "no:cacheprovider"]
    return [
        Step(file, [python, "-m", "pytest", *options, file, *arguments], True, {"OMP_NUM_THREADS": "2"}, limit_s)
        for file in files
    ]


def doctor_step(machine: Machine, device: str) -> Step:
    shards = min(2, len(machine.memories_gib) or 2)
    return Step("doctor", [machine.python, "-m", "phalanx", "doctor", "--device", device, "-tp", str(shards)])


def stage_rounds(stage: int, root: Path, machine: Machine, output: Path, scratch: Path, limit_s: float) -> list[Round]:
    if stage == 1:
        return _first_rounds(machine, output, scratch, limit_s)
    if stage == 2:
        # Stage 1 has the other engines.
        flags = "--engines", "default", "fp8-rows", "transformers", "enforce-eager"
        dense = _benchmark("benchmark", machine, "--output-json", output / "stage2-benchmark.json", *flags)
        flags = "--brief", "--engines", "default", "fp8"
        experts = _benchmark("experts", machine, "--output-json", output / "stage2-experts.json", *flags, experts=True)
        return [[replace(dense, limit_s=_DENSE_BENCHMARK_SHARE * limit_s)], [experts]]
    files = [file for file in gpu_test_files(root) if _stage_of(file) == stage]
    return [pytest_steps(machine.python, files)]


def _first_rounds(machine: Machine, output: Path, scratch: Path, limit_s: float) -> list[Round]:
    models = [f"{MODEL_TESTS}::test_matches_transformers[{model}]" for model in MODELS]
    tests = pytest_steps(machine.python, models, limit_s=_MODELS_SHARE * limit_s)
    together = [replace(step, name=f"the {model} model") for model, step in zip(MODELS, tests, strict=True)]
    flags = "--brief", "--checkpoints", scratch / "checkpoints"
    # Its three servers would leave a smaller card no room for the tests.
    if not machine.memories_gib or machine.memories_gib[0] >= _COMPILE_AHEAD_GIB:
        ahead = _benchmark("compiling ahead", machine, "--prepare", *flags)
        together.append(replace(ahead, limit_s=_AHEAD_SHARE * limit_s))
    doctor = doctor_step(machine, "cuda" if machine.memories_gib else "cpu")
    together.append(replace(doctor, limit_s=_AHEAD_SHARE * limit_s))
    (faults,) = pytest_steps(machine.python, [FAULT_TESTS], limit_s=_FAULTS_SHARE * limit_s)
    speed = _benchmark("speed", machine, "--output-json", output / "stage1-benchmark.json", *flags)
    return [together, [replace(faults, name="faults")], [speed]]


def _benchmark(name: str, machine: Machine, *flags: object, experts: bool = False) -> Step:
    fit: list[str] = []
    if not machine.memories_gib:
        fit = ["--shape", "tiny-experts" if experts else "tiny", "--device", "cpu"]
    elif experts:
        # All 48 layers, in two codings, would take 92 GB of disk.
        fit = ["--shape", "qwen3-30b-a3b", "--layers", "8" if machine.memories_gib[0] > _WHOLE_MODEL_GIB else "4"]
    elif machine.memories_gib[0] < _WHOLE_MODEL_GIB:
        fit = ["--layers", "16"]
    return Step(name, [machine.python, "benchmarks/gpu.py", *map(str, flags), *fit])


def _stage_of(file: str) -> int:
    if file in (MODEL_TESTS, FAULT_TESTS):
        return 1
    return 4 if file.startswith("tests/kernels/") and not file.endswith("/test_sanitizer.py") else 3


def _has_gpu_mark(path: Path) -> bool:
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:
        # pytest will say what is wrong with it.
        return True
    return any(
        isinstance(node, ast.Attribute) and node.attr == "gpu" and ast.unparse(node.value).endswith("mark")
        for node in ast.walk(tree)
    )
