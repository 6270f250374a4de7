"""Between the APIs and the engine: prompts become requests, and tokens become text."""
