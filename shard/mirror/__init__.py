"""A rank's side of the KV mirror: a copy of the KV cache in host memory, which outlives the worker."""
