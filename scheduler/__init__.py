"""The APIs, text, batching, KV blocks and the life of the group. Nothing here imports torch."""
