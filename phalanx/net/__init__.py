"""Addresses, TLS, keys, and what every gRPC server shares."""
