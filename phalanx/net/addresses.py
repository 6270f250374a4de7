"""HOST:PORT addresses."""

import os
import socket

from phalanx.errors import ConfigError


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535 or "/" in host:
        raise ConfigError(f"{address!r} is not an address; write HOST:PORT, such as 127.0.0.1:50051.")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """One IP address of a host, IPv4 if it has any."""
    family, *_, address = min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM), key=lambda found: found[0])
    return family, str(address[0])


def listen(host: str, port: int, flag: str) -> socket.socket:
    """A listening socket, or an error that names the flag to change."""
    try:
        family, ip = resolve(host)
        return socket.create_server((ip, port), family=family, backlog=4096)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(f"Cannot listen on {join_address(host, port)}: {reason}. Change {flag}.") from None
