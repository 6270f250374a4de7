"""Which steps there are, and the stage of each."""

import ast
from collections.abc import Sequence
from pathlib import Path

from gpu_run.machine import Machine
from gpu_run.runner import Step

STAGES = {
    1: "versions, the doctor, kernels against the reference, served models against transformers, and real faults",
    2: "the benchmark",
    3: "the sanitizers, two shards, and every other GPU test",
}

# In the order in which they start. Every other file with a GPU test is in stage 3.
FIRST_TESTS = (
    "tests/gpu/test_generation.py",
    "tests/gpu/test_hybrids.py",
    "tests/gpu/test_latent.py",
    "tests/gpu/test_images.py",
    "tests/gpu/test_device_faults.py",
    "tests/gpu/test_not_finite.py",
    "tests/kernels/cuda/test_ops.py",
    "tests/kernels/cuda/test_recurrent.py",
    "tests/kernels/cuda/test_mirror.py",
    "tests/kernels/cuda/test_attention.py",
    "tests/kernels/cuda/test_latent.py",
    "tests/kernels/cuda/test_fp8_cache.py",
    "tests/kernels/cuda/test_quantized.py",
    "tests/kernels/cuda/test_row_scales.py",
    "tests/kernels/cuda/test_self_check.py",
    "tests/kernels/cuda/test_sample.py",
    "tests/kernels/cuda/test_llama.py",
    "tests/kernels/cuda/test_latent_models.py",
    "tests/kernels/cuda/test_graphs.py",
)

_WHOLE_MODEL_GIB = 22


def gpu_test_files(root: Path) -> list[str]:
    """Read and not imported, so that a file whose import fails or hangs is still one step among the others."""
    return sorted(str(path.relative_to(root)) for path in root.glob("tests/**/test_*.py") if _has_gpu_mark(path))


def pytest_steps(python: str, files: Sequence[str], arguments: Sequence[str] = ()) -> list[Step]:
    """Each file has a process, so a test that poisons its CUDA context spoils no other file."""
    options = ["-m", "gpu", "-q", "-rN", "--tb=short", "--durations=3", "-p", "no:cacheprovider"]
    return [
        Step(file, [python, "-m", "pytest", *options, file, *arguments], True, {"OMP_NUM_THREADS": "2"})
        for file in files
    ]


def doctor_step(machine: Machine, device: str) -> Step:
    shards = min(2, len(machine.memories_gib) or 2)
    return Step("doctor", [machine.python, "-m", "phalanx", "doctor", "--device", device, "-tp", str(shards)])


def stage_steps(stage: int, root: Path, machine: Machine, benchmark_json: Path) -> list[Step]:
    if stage == 2:
        flags = ["--output-json", str(benchmark_json)]
        if not machine.memories_gib:
            flags += ["--shape", "tiny", "--device", "cpu"]
        elif machine.memories_gib[0] < _WHOLE_MODEL_GIB:
            flags += ["--layers", "16"]
        return [Step("benchmark", [machine.python, "benchmarks/gpu.py", *flags])]
    files = gpu_test_files(root)
    if stage == 3:
        return pytest_steps(machine.python, [file for file in files if file not in FIRST_TESTS])
    doctor = doctor_step(machine, "cuda" if machine.memories_gib else "cpu")
    return [doctor, *pytest_steps(machine.python, [file for file in FIRST_TESTS if file in files])]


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
