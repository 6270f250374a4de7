"""What the CUDA ops share: the GPU, and the kernels of the .cu files."""

from collections.abc import Collection

import torch
import triton
from torch import Tensor

from phalanx.kernels.cuda.compiler import LAZY_SOURCES, SOURCE_DIR, SOURCES, CompileError, build_cubin
from phalanx.kernels.cuda.driver import Argument, Context, DriverError
from phalanx.kernels.cuda.products.rounding import Rounded
from phalanx.kernels.tuned import KernelsUnavailable, TunedOps

WARP = 32
MAX_THREADS = 1024
ACTIVATION_THREADS = 256
_VECTOR_BYTES = 16


class CudaBase(TunedOps):
    """Each group of ops is a subclass, and `CudaOps` joins them."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        deterministic: bool = False,
        avoided: Collection[str] = (),
        fp8_cache: bool = False,
    ) -> None:
        """Loads the .cu files, or raises KernelsUnavailable. Triton and LAZY_SOURCES wait for first use."""
        super().__init__(device, dtype, dtype, avoided, fp8_cache)
        self.deterministic = deterministic
        if not torch.cuda.is_available():
            raise KernelsUnavailable(f"torch {torch.__version__} finds no CUDA device.")
        index = torch.cuda.current_device() if device.index is None else device.index
        gpu = torch.cuda.get_device_properties(index)
        self._architecture = 10 * gpu.major + gpu.minor
        self._multiprocessors = gpu.multi_processor_count
        needed = 80 if dtype == torch.bfloat16 else 75
        if self._architecture < needed:
            raise KernelsUnavailable(
                f"The CUDA kernels need sm_{needed} or later for {dtype}, and {gpu.name} is sm_{self._architecture}."
            )

        # cuBLAS may otherwise add the parts of a split sum in 16 bits, which can exceed what the checks allow.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        cubins = {}
        for name in SOURCES.keys() - LAZY_SOURCES.keys() - self.avoided:
            try:
                cubins[name] = build_cubin(SOURCE_DIR / SOURCES[name], dtype, self._architecture)
            except CompileError as error:
                self.unbuilt[name] = str(error)
        try:
            self._context = Context(index)
        except (RuntimeError, OSError) as error:
            raise KernelsUnavailable(f"The CUDA driver could not load the kernels: {error}") from error
        for name, cubin in cubins.items():
            try:
                self._context.load(name, cubin)
            except DriverError as error:
                self.unbuilt[name] = str(error)
        try:
            # Triton builds a C module here. By the first step it would be too late to fall back.
            triton.runtime.driver.active.get_current_target()
        except Exception as error:
            raise KernelsUnavailable(
                f"Triton could not start; it needs a C compiler, Python's headers and a writable cache: {error}"
            ) from error

    @property
    def rounds_to_fp8(self) -> bool:
        """Whether products with FP8 weights may use FP8 tensor cores. It depends on neither the batch nor a timing."""
        return self.fp8_inputs and self._architecture >= 89 and self.dtype != torch.float32

    def round_to_fp8(self, x: Tensor, group: int = 0, multiple: int = 1) -> Rounded:
        """One scale for each token, or with a `group` of FP8_GROUP for each such run of its columns.

        Rows of zeros pad the result to a `multiple` of tokens.
        """
        x, tokens, width = x.contiguous(), len(x) + -len(x) % multiple, x.shape[1]
        codes = x.new_empty(tokens, width, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(-(-width // (group or width)), tokens, dtype=torch.float32)
        threads = min(self._threads(width), ACTIVATION_THREADS)
        chunks = -(-width * x.itemsize // (_VECTOR_BYTES * threads)) if group else 1
        self._load_and_launch("round_to_fp8", (tokens, chunks), threads, codes, scales, x, len(x), width, group)
        return Rounded(codes, scales)

    def _activation(self, name: str, x: Tensor, width: int, *more: Tensor | float, tokens: int | None = None) -> Tensor:
        out = x.new_empty(x.shape[0] if tokens is None else tokens, width)
        self._elementwise(name, out, x, *more)
        return out

    def _elementwise(self, name: str, out: Tensor, x: Tensor, *more: Tensor | float) -> None:
        tokens, width = out.shape
        chunks = -(-width * self.dtype.itemsize // (_VECTOR_BYTES * ACTIVATION_THREADS))
        threads = min(self._threads(width), ACTIVATION_THREADS)
        self._load_and_launch(name, (tokens, chunks), threads, out, x, width, *more)

    def _load_and_launch(self, name: str, grid: tuple[int, int], threads: int, *arguments: Argument) -> None:
        """The self-check, or the step that proves a new group, makes the first launch. No request waits for one."""
        if not self._context.has(name):
            self._context.load(name, build_cubin(SOURCE_DIR / SOURCES[name], self.dtype, self._architecture))
        self._context.launch(name, grid, threads, *arguments)

    def _threads(self, items: int) -> int:
        """Enough whole warps for each thread to take one vector of the items, if a thread block holds that many."""
        warps = -(-items * self.dtype.itemsize // (_VECTOR_BYTES * WARP))
        return min(warps * WARP, MAX_THREADS)
