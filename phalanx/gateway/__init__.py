"""The gateway: serves every API of a scheduler from a fleet of replicas, and moves streams between them."""
