"""Benchmarks of speed and of faults. They drive real server processes, as users do."""
