"""Replicas, gateways and a KV store on this machine, and the suite that breaks them."""
