"""Phalanx: a tensor-parallel LLM inference server that survives the loss of a shard."""

__version__ = "0.1.0"
