"""Guesses from a draft model or a prediction head: whom to ask them for, and whether they pay."""
