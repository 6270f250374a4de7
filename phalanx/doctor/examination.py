"""The checks, in order. This process never loads torch or the driver: its probes do."""

import contextlib
from collections.abc import Callable, Iterator

from phalanx.doctor import verdicts
from phalanx.doctor.facts import DriverFacts, HostFacts, Torch
from phalanx.doctor.ranks import ProbeError, ProbeLostError, Ranks
from phalanx.doctor.verdicts import DRIVER_FIX, Diagnosis
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.group.choices import BUDGET_S
from phalanx.scheduler.telemetry.tuning import render_card

_SMALL_BYTES, _LARGE_BYTES = 8 << 10, 16 << 20
"""The hidden states of one token of an 8B model, and of a prefill of 2,048."""

_INSTALL_FIX = (
    'See whether `python -c "import torch"` works, and install torch again if not. On a slow disk, raise --timeout.'
)
_CONTEXT_FIX = f"The GPU may be full, or in exclusive mode and taken; see nvidia-smi. Otherwise: {DRIVER_FIX}"
_NVRTC_FIX = (
    "Install torch's CUDA wheel, which brings NVRTC and Triton, a C compiler and Python's headers. Until then shards "
    "run plain torch, which is much slower."
)
_TRITON_FIX = "Use the Triton that torch's wheel asks for, and an empty, writable TRITON_CACHE_DIR; or report a bug."
_NATIVE_FIX = "Install Phalanx again, and report a bug if that does not help."
_NCCL_FIX = (
    "Run again with NCCL_DEBUG=INFO for NCCL's own account. If NCCL_P2P_DISABLE=1 cures it, peer-to-peer transfers are "
    "broken: turn off PCI ACS or the IOMMU, or serve with that setting. If NCCL_SHM_DISABLE=1 does, enlarge /dev/shm."
)
_TUNING_FIX = "A server passes over a kernel that fails, and may then be slower. Please report a bug."
_BUFFER_FIX = "Look in dmesg for a lack of memory. A sandbox must allow memfd_create and abstract Unix sockets."


class _CannotGoOn(Exception):
    """Later checks need what has just failed."""


class Examination:
    def __init__(
        self,
        shards: int,
        device: str,
        timeout_s: float,
        report: Callable[[Diagnosis], None],
        tune_kernels: bool | None = None,
    ) -> None:
        self._shards = shards
        self._device = device
        self._report = report
        self._tune_kernels = tune_kernels
        self._tuning_s = min(BUDGET_S, timeout_s / 2)
        self._avoided: list[str] | None = None
        """The paths that failed the self-check, once it has run."""
        self._ranks = Ranks(timeout_s)

    def run(self) -> str:
        """Reports each verdict as it is reached. Returns the device that was checked, or "" if it got to none."""
        device = ""
        try:
            self._ranks.grow(1)
            torch = self._find_gpus() if self._device != "cpu" else None
            with self._check("torch", _INSTALL_FIX):
                self._ranks.ask("importing torch", "import_torch")
                host = HostFacts(**self._ranks.ask("looking at the host", "describe_host")[0])
            device = "cuda" if torch else "cpu"
            if torch:
                self._examine_gpus(torch, host)
            else:
                self._examine_cpu(host)
            if torch if self._tune_kernels is None else self._tune_kernels:
                self._choose_kernels()
        except _CannotGoOn:
            pass
        finally:
            for name in self._ranks.close():
                self._report(
                    Diagnosis("FAIL", "clean-up", f"{name} outlives SIGKILL: it is stuck in a driver", DRIVER_FIX)
                )
        return device

    def _find_gpus(self) -> Torch | None:
        """None where `serve` would run on the CPU."""
        with self._check("driver", DRIVER_FIX):
            driver = DriverFacts(**self._ranks.ask("starting the driver", "describe_driver")[0])
        if self._device == "auto" and not (driver.cards or driver.cuda or driver.error):
            self._report(Diagnosis("ok", "driver", "no NVIDIA GPU or driver, so shards run on the CPU"))
            return None
        if not self._accept(verdicts.judge_driver(driver)):
            return None
        with self._check("torch", _INSTALL_FIX):
            self._ranks.ask("importing torch", "import_torch")
        with self._check("GPUs", DRIVER_FIX):
            torch = Torch.from_json(self._ranks.ask("listing the GPUs", "describe_torch")[0])
        if not self._accept(verdicts.judge_torch(torch, driver)):
            return None
        found = verdicts.judge_gpus(torch, self._shards)
        if len(torch.gpus) < self._shards:
            self._accept(*found)
            return None
        # With enough GPUs `serve` takes them, fit or not.
        self._require(*found)
        return torch

    def _examine_gpus(self, torch: Torch, host: HostFacts) -> None:
        if self._shards > 1:
            self._require(*verdicts.judge_nccl(torch, host))
        self._start_the_rest()
        dtype = "bfloat16" if all(gpu.architecture >= 80 for gpu in torch.gpus) else "float16"
        with self._check("context", _CONTEXT_FIX):
            self._ranks.ask("opening its GPU", "open_gpu", ranked=True, dtype=dtype)
        # NCCL needs none of our kernels, so it is still worth trying after their errors.
        with self._check("NVRTC", _NVRTC_FIX, needed=False):
            self._ranks.ask("compiling the CUDA kernels", "load_kernels", threads=1)
            self._report(Diagnosis("ok", "NVRTC", "it works, and Triton starts"))
            with self._check("kernels", _TRITON_FIX, needed=False):
                self._check_kernels(dtype, _TRITON_FIX)
        self._time_all_reduce(pb.TRANSPORT_NCCL, "NCCL", _NCCL_FIX)

    def _examine_cpu(self, host: HostFacts) -> None:
        self._require(verdicts.judge_cpu(host, self._shards))
        self._start_the_rest()
        with self._check("kernels", _NATIVE_FIX):
            self._ranks.ask("loading the kernels", "load_kernels", threads=max(1, host.cores // self._shards))
            self._check_kernels("bfloat16", _NATIVE_FIX)
        self._time_all_reduce(pb.TRANSPORT_SHARED_BUFFER, "a shared buffer", _BUFFER_FIX)

    def _start_the_rest(self) -> None:
        self._ranks.grow(self._shards)
        with self._check("torch", _INSTALL_FIX):
            self._ranks.ask("importing torch", "import_torch")

    def _check_kernels(self, dtype: str, fix: str) -> None:
        outcomes = self._ranks.ask("checking the kernels", "self_check")
        failed = {path: (rank, why) for rank, (_, reasons) in enumerate(outcomes) for path, why in reasons.items()}
        self._avoided = sorted(failed)
        passed = [path for path in outcomes[0][0] if path not in failed]
        self._report(Diagnosis("ok", "kernels", f"{', '.join(passed)} match the reference, in {dtype}"))
        for path, (rank, why) in sorted(failed.items()):
            finding = f"{path} failed on rank {rank}, so a server would take a slower, safe path in its place: {why}"
            self._report(Diagnosis("warn", "kernels", finding, fix))

    def _choose_kernels(self) -> None:
        """Comes last, because a candidate may end its probe. A server survives that, so it is only a warning."""
        if self._avoided is None:
            return
        try:
            outcomes = self._ranks.ask(
                "timing kernels", "choose_kernels", avoided=self._avoided, budget_s=self._tuning_s
            )
        except (ProbeError, ProbeLostError) as error:
            self._report(Diagnosis("warn", "tuning", str(error), _TUNING_FIX))
            return
        # As in a server, the lowest rank with each kind of card decides.
        for card in {card["name"]: card for card, _ in reversed(outcomes)}.values():
            self._report(Diagnosis("ok", "tuning", "\n".join(render_card(card))))
        failed = {path: (rank, why) for rank, (_, reasons) in enumerate(outcomes) for path, why in reasons.items()}
        for path, (rank, why) in sorted(failed.items()):
            self._report(Diagnosis("warn", "tuning", f"{path} failed on rank {rank}: {why}", _TUNING_FIX))

    def _time_all_reduce(self, transport: int, way: str, fix: str) -> None:
        if self._shards == 1:
            self._report(Diagnosis("ok", "all-reduce", "one shard needs none; to time one, add -tp 2"))
            return
        ask = self._ranks.ask
        with self._check("all-reduce", fix):
            rendezvous = ask("opening the group", "open_group", ranked=True, size=self._shards, transport=transport)[0]
            if transports := set().union(*ask("joining the group", "join", rendezvous=rendezvous)):
                self._report(verdicts.judge_transports(transports))
            small_s = max(ask("summing 8 KiB", "all_reduce", size_bytes=_SMALL_BYTES, repeats=50))
            large_s = max(ask("summing 16 MiB", "all_reduce", size_bytes=_LARGE_BYTES, repeats=4))
            times = f"8 KiB in {small_s * 1e6:,.0f} us, 16 MiB in {large_s * 1e3:,.2f} ms"
            rate = f"{_LARGE_BYTES / large_s / 1e9:.1f} GB/s"
            self._report(
                Diagnosis("ok", "all-reduce", f"{self._shards} shards over {way}, right sums: {times} ({rate})")
            )
        with self._check(
            "abort", "Serving still recovers, more slowly, by replacing every shard. Please report a bug."
        ):
            ask("leaving the group", "leave")
            self._report(Diagnosis("ok", "abort", "every shard left the group, and its device still works"))

    def _accept(self, *found: Diagnosis) -> bool:
        """Whether the GPUs are still usable. Under --device auto it is no failure if not, as the CPU is used."""
        if self._device == "cuda":
            self._require(*found)
            return True
        for verdict in found:
            self._report(verdict.at_most_a_warning())
        return all(verdict.level != "FAIL" for verdict in found)

    def _require(self, *found: Diagnosis) -> None:
        for verdict in found:
            self._report(verdict)
        if any(verdict.level == "FAIL" for verdict in found):
            raise _CannotGoOn

    @contextlib.contextmanager
    def _check(self, check: str, fix: str, needed: bool = True) -> Iterator[None]:
        try:
            yield
        except (ProbeError, ProbeLostError) as error:
            self._report(Diagnosis("FAIL", check, str(error), fix))
            if needed or isinstance(error, ProbeLostError):
                raise _CannotGoOn from None
