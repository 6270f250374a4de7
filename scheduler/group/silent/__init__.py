"""Verdicts on faults that make no noise: ranks that compute wrongly, and ranks that compute slowly."""
