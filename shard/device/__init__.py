"""The device, the kernels that run on it, and copies to and from it."""
