"""Decides which replica runs each prompt. Events go in and actions come out, with no I/O and no clock."""
