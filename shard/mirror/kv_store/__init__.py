"""Moves pages between the mirror and the KV store. Only a worker whose scheduler has a store imports this."""
