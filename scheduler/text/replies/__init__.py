"""Splits a reply into thought, text and tool calls, as it streams."""
