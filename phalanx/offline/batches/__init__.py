"""Runs many requests against one server."""
