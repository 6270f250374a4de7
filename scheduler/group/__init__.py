"""The life of the group of shards. Nothing here has I/O or a clock."""
