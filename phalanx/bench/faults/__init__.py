"""The suites of `phalanx bench faults`."""
