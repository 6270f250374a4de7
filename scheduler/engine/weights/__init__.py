"""Which weights a step computes with: a set of the model's own, and the adapters in the ranks' slots."""
