"""The OpenAI API, and the routes that vLLM adds to it."""
