"""The worst that valid clients can do to one server, all at once."""
