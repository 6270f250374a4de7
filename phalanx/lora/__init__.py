"""Only a path that vLLM's examples import from. Adapters run in shard/models/adapters."""
