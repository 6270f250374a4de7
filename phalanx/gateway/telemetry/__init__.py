"""A gateway's log lines, /status and /metrics."""
