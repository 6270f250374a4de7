"""Guesses from a draft model or a prediction head, made on the ranks after a step is sampled."""
