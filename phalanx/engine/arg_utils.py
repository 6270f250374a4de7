"""Where vLLM has these."""

from phalanx.offline.engine_args import EngineArgs

__all__ = ["EngineArgs"]
