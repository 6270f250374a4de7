"""Attention in Triton: over paged keys and values, and over latents with their indexer."""
