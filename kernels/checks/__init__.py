"""Trials that compare each path of a tuned back end with the reference, on the shapes of one model."""
