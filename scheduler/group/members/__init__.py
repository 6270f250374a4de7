"""The shards that a scheduler knows: which have ranks, which are spare, and when that changes."""
