"""From a step's message to its tokens."""
