"""Requests whose one output is a vector."""
