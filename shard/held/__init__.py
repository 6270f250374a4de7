"""Finished weights in read-only memory that outlives the worker that loaded them."""
