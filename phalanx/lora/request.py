"""Where vLLM has this."""

from phalanx.offline.adapters import LoRARequest

__all__ = ["LoRARequest"]
