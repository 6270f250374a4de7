"""A shard's gRPC service. Nothing here imports torch."""
