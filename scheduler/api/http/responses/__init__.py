"""OpenAI's Responses API, without its storage."""
