"""Finds the size of a slice from a config alone, by running the real loader on tensors that have no values."""
