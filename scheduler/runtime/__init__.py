"""Runs the engine and the group's lifecycle, and does their I/O."""
