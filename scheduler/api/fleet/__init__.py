"""phalanx.fleet.v1: the service that a replica gives to gateways, and the wire forms that both sides use."""
