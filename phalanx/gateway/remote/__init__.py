"""The links to the replicas, and the doors through which the APIs reach them. All routing is left to the router."""
