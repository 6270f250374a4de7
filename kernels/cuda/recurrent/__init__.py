"""The layers that keep a state instead of a cache."""
