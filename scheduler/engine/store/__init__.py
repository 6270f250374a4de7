"""The scheduler's side of the KV store, which replicas share: what is written to it, and what is fetched."""
