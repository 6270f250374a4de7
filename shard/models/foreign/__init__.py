"""Models that no family of ours describes, run through transformers' own code."""
