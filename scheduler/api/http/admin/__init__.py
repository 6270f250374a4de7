"""The routes that change a server."""
