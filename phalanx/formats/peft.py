"""LoRA adapters, as PEFT saves them."""

from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class AdapterModule:
    """What an adapter adds to one matrix: `scale * B @ A @ x`, also where the base is stored transposed."""

    name: str
    """As in the base model that PEFT wrapped, such as `model.layers.0.self_attn.q_proj`."""
    rank: int
    scale: float
    inputs: int
    """For an embedding, the tokens."""
    outputs: int
    dtype: str
    """Of both A and B: float32, bfloat16 or float16."""
    a: bytes = field(repr=False)
    """[rank, inputs], by rows."""
    b: bytes = field(repr=False)
    """[outputs, rank], by rows."""


@dataclass(frozen=True)
class Adapter:
    name: str
    """What requests give as `model`."""
    digest: str
    """SHA-256 of the modules, in hex. It does not depend on the name or the path."""
    modules: tuple[AdapterModule, ...] = field(repr=False, compare=False)
    """Sorted by name. A gateway's copy of an adapter has none."""
    path: str = field(default="", compare=False)
    """The folder or the hub name that it was read from."""

    @cached_property
    def rank(self) -> int:
        return max((module.rank for module in self.modules), default=0)

    @cached_property
    def size_bytes(self) -> int:
        return sum(len(module.a) + len(module.b) for module in self.modules)
