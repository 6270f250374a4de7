"""Each hot op has several kernels. A shard times them on its model's shapes, and keeps the fastest."""
