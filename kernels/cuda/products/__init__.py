"""Products with one matrix, dense or quantised."""
