"""phalanx status"""

import argparse
import json
from dataclasses import dataclass
from typing import Any

from phalanx.cli.requests import AccessFlags
from phalanx.host.flags import add_flags, flag, read_flags
from phalanx.net.status import read_status
from phalanx.scheduler.telemetry import tuning

_ORIGINS = {"files": ", weights from the files", "held": ", weights from held memory", "kept": ", weights kept"}
_FINDINGS = {
    "slow": "Last slow rank: {rank}, at {time}, {ratio:.1f} times as slow",
    "mirror_damaged": "Last damage in the KV mirror: found by rank {rank} at {time}; pages not used: {pages}",
}
"""The silent faults that lose no group, and so are never the last fault."""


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
    render = _render_fleet if status.get("role") == "gateway" else _render
    print(json.dumps(status, indent=2) if flags.json else render(status))
    return 0 if status["state"] == "serving" else 1


def _render(status: dict[str, Any]) -> str:
    requests, blocks = status["requests"], status["kv_blocks"]
    states = status.get("states") or {}
    of_states = f", and {states['used']:,} of {states['total']:,} recurrent states" if states.get("total") else ""
    device = f" on {status['device']}, {status['dtype']}" if status["device"] else ""
    if (cache := status.get("kv_cache_dtype")) and cache != status["dtype"]:
        device += f", {cache} KV cache"
    lines = [
        f"{status['model']}{device}: {status['state']}, epoch {status['epoch']}",
        f"{requests['running']} running, {requests['waiting']} waiting; "
        f"{blocks['used']:,} of {blocks['total']:,} KV blocks in use{of_states}",
        *([f"Weights {status['weights_id']}"] if status.get("weights_id") else []),
        *(f"Open requests still use the weights {older}" for older in status.get("older_weights_ids", ())),
        *([f"Adapters: {', '.join(status['adapters'])}"] if status.get("adapters") else []),
        "",
        *render_shards(status),
    ]
    if store := status.get("kv_store"):
        lines += ["", _render_store(store)]
    if checks := status.get("checks"):
        lines += ["", _render_checks(checks)]
    if fallbacks := status.get("fallbacks"):
        lines += ["", *(f"A safe path replaces {path}: {reason}" for path, reason in fallbacks.items())]
    if chosen := status.get("tuning") and tuning.render(status["tuning"]):
        lines += ["", *chosen]
    if fault := status["last_fault"]:
        rank = "" if fault["rank"] is None else f" at rank {fault['rank']}"
        lines += ["", f"Last fault{rank}: {fault['detail']} ({fault['cause']})"]
    latest = {entry["event"]: entry for entry in status.get("timeline", ())}
    lines += [
        line for event, words in _FINDINGS.items() if event in latest for line in ("", words.format(**latest[event]))
    ]
    return "\n".join(lines)


def _render_fleet(status: dict[str, Any]) -> str:
    requests, replicas = status["requests"], status["replicas"]
    ready = sum(replica["state"] == "ready" for replica in replicas)
    moves = ", ".join(f"{count:,} ({reason})" for reason, count in status["moves"].items() if count)
    rows: list[tuple[str, ...]] = [
        ("replica", "state", "streams", "running", "waiting", "KV", "faults", "version", "weights", "model")
    ]
    for replica in replicas:
        load, cache = replica["requests"], replica["kv_tokens"]
        usage = f"{cache['used'] / cache['total']:.0%}" if cache["total"] else None
        cells = replica["address"], replica["state"], replica["streams"], load["running"], load["waiting"], usage
        serves = replica["version"], replica["weights_id"], next(iter(replica["models"]), None)
        rows.append(tuple("-" if cell is None else str(cell) for cell in (*cells, replica["faults"], *serves)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        f"Gateway of {', '.join(status['models']) or 'no model yet'}: {status['state']}, "
        f"{ready} of {len(replicas)} replicas ready",
        f"{requests['running']} running, {requests['waiting']} waiting for a replica; streams moved: {moves or 'none'}",
        "",
        *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
    ]
    if reasons := [f"{each['address']} is {each['state']}: {each['reason']}" for each in replicas if each["reason"]]:
        lines += ["", *reasons]
    return "\n".join(lines)


def _render_store(store: dict[str, Any]) -> str:
    troubles = {name.replace("_", " "): store[name] for name in ("errors", "timeouts", "rejected_values", "recalls")}
    return (
        f"KV store: {'connected' if store['is_up'] else 'unreachable'}; {store['fetched_tokens']:,} tokens fetched, "
        f"{store['written_pages']:,} pages written, {store['backlog_pages']:,} to write"
    ) + "".join(f"; {name}: {count:,}" for name, count in troubles.items() if count)


def _render_checks(checks: dict[str, Any]) -> str:
    if not checks["interval_s"]:
        return "The checks for silent faults are off."
    age_s = checks["canary_age_s"]
    canary = "no canary has run yet" if age_s is None else f"the last canary passed {age_s:.0f} s ago"
    return f"Checks run every {checks['interval_s']:g} s; {canary}."


def render_shards(group: dict[str, Any]) -> list[str]:
    lines = [f"{'rank':<9}{'pid':<9}{'address':<24}state"]
    for shard in group["shards"] + group["standbys"]:
        state = f"{shard['state']} {shard.get('progress', '')}".strip() + ", leaving" * shard.get("leaving", False)
        state += ", slow" * shard.get("slow", False) + _ORIGINS.get(shard.get("weights"), "")
        state += f", not held ({shard['unheld_reason']})" if "unheld_reason" in shard else ""
        state += f": {shard['problem']}" if "problem" in shard else ""
        lines.append(f"{shard.get('rank', 'standby'):<9}{shard['pid'] or '-':<9}{shard['address'] or '-':<23} {state}")
    if group.get("degraded"):
        lines += ["", f"Degraded: {len(group['shards'])} of {group['full_size']} shards."]
    return lines + [line for missing in group.get("missing", ()) for line in ("", missing["message"])]
