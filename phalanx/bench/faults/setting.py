"""What the fault suites are given, and what they give back."""

from dataclasses import dataclass
from typing import Any

from phalanx.bench.faults.network import Network
from phalanx.host.flags import flag

Row = dict[str, Any]
"""One line of a suite's table. "problems" lists what went wrong; times are reported, and never judged."""


@dataclass(frozen=True)
class Setting:
    suites: str = flag(
        "teardown,recover",
        "with commas: teardown, recover, moments, silent, pause, mirror, checking, soak, resize, resize-soak, fleet, "
        "leaks, calm, hostile",
    )
    only: str = flag("", "run just these cases of the suites that have cases, with commas")
    tensor_parallel_size: int = flag(2, "the shards in the group", minimum=2, short="-tp")
    quantization: str | None = flag(None, "the servers' --quantization, such as int8")
    runs: int | None = flag(
        None,
        "rounds of soak (default: 100), resize-soak (30), leaks (200), mirror (4), and intervals of checking (2)",
        minimum=1,
    )
    duration_s: float = flag(600, "the length of calm")
    patience_s: float = flag(
        300, "the time that a case of hostile has to end, and one of silent to be found", minimum=1
    )
    jobs: int = flag(1, "runs of leaks at once", minimum=1)
    seed: int = flag(0, "for the choice and timing of random faults")
    output_json: str | None = flag(None, "a file for the results")

    def wants(self, fault: str) -> bool:
        return not self.only or fault in self.only.split(",")


@dataclass(frozen=True)
class Bench:
    setting: Setting
    model: str
    """A folder: the private network cannot reach the hub."""
    network: Network | None

    @property
    def size(self) -> int:
        return self.setting.tensor_parallel_size


def problems(**checks: object) -> list[str]:
    """The names of the checks that do not hold."""
    return [f"not {name.replace('_', ' ')}" for name, holds in checks.items() if not holds]
