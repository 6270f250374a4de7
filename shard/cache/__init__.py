"""A rank's cache: what each layer keeps between steps, how layers share blocks, and the tensors that hold them."""
