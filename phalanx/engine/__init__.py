"""Only a path that vLLM's examples import from. The engine is in scheduler/engine."""
