"""phalanx.v1, our own gRPC API."""
