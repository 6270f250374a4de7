"""phalanx status"""

import argparse
import json
from dataclasses import dataclass
from typing import Any

from phalanx.cli.requests import AccessFlags
from phalanx.host.flags import add_flags, flag, read_flags
from phalanx.net.status import read_status


@dataclass(frozen=True)
class StatusFlags(AccessFlags):
    url: str = flag("127.0.0.1:8000", "the server's HTTP port")
    json: bool = flag(False, "print /status as it is")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, StatusFlags)


def run(arguments: argparse.Namespace) -> int:
    """Exits with 0 only if the server is serving."""
    flags = StatusFlags(**read_flags(StatusFlags, arguments))
    status = read_status(flags.url, **flags.access())
    print(json.dumps(status, indent=2) if flags.json else _render(status))
    return 0 if status["state"] == "serving" else 1


def _render(status: dict[str, Any]) -> str:
    requests, blocks = status["requests"], status["kv_blocks"]
    device = f" on {status['device']}, {status['dtype']}" if status["device"] else ""
    lines = [
        f"{status['model']}{device}: {status['state']}, epoch {status['epoch']}",
        f"{requests['running']} running, {requests['waiting']} waiting; "
        f"{blocks['used']:,} of {blocks['total']:,} KV blocks in use",
        "",
        f"{'rank':<9}{'pid':<9}{'address':<24}state",
    ]
    for shard in status["shards"] + status["standbys"]:
        state = f"{shard['state']} {shard.get('progress', '')}".strip()
        lines.append(f"{shard.get('rank', 'standby'):<9}{shard['pid'] or '-':<9}{shard['address'] or '-':<23} {state}")
    if fallbacks := status.get("fallbacks"):
        lines += ["", *(f"A safe path replaces {path}: {reason}" for path, reason in fallbacks.items())]
    if fault := status["last_fault"]:
        rank = "" if fault["rank"] is None else f" at rank {fault['rank']}"
        lines += ["", f"Last fault{rank}: {fault['detail']}"]
    return "\n".join(lines)
