"""Where vLLM has this."""

from phalanx.offline.pooling import PoolingParams

__all__ = ["PoolingParams"]
