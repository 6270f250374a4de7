"""The status page: one document with no data in it, which polls /status."""
