"""Requests in, steps out. Nothing here has I/O or a clock."""
