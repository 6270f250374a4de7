"""The HTTP port: health, status, and the OpenAI API."""
