"""Where vLLM has these."""

from phalanx.offline.engine_args import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
