"""Held weights, as seen from outside a server."""

from pathlib import Path

import psutil


def held_files(server):
    """For each rank, the inodes of the weights that its worker has mapped. Reading the checkpoint makes new ones."""
    maps = [Path(f"/proc/{shard['pid']}/maps").read_text().splitlines() for shard in server.status()["shards"]]
    inodes = [{line.split()[4] for line in lines if "memfd:phalanx-weights" in line} for lines in maps]
    assert all(inodes)
    return inodes


def holds_weights(pid):
    """Whether it has the socket on which they are handed out."""
    sockets = psutil.Process(pid).net_connections("unix")
    return any("phalanx-held-" in each.laddr and not each.raddr for each in sockets)
