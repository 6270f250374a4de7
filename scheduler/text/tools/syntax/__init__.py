"""What the formats of tool calls are built from: their description, and the readers of calls and values."""
