"""The three APIs. Each is a thin adapter over the frontend."""
