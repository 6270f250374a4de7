"""One rank of a group: a service process without torch, and the worker that it runs."""
