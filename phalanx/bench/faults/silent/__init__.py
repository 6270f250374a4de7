"""Faults that make no noise: damaged memory, wrong arithmetic and a slow rank."""
