"""Structured output. llguidance runs in a process of its own: a grammar can crash it, or hold it for seconds."""
