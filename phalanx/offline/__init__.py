"""Many prompts at once: `LLM`, with vLLM's call shapes, and files of prompts."""
