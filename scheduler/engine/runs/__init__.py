"""Runs: several decode steps that one message orders, and that one result answers."""
