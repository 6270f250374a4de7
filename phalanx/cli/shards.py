"""phalanx shards"""

import argparse
import json
from dataclasses import dataclass
from typing import Any

import grpc

from phalanx.cli.requests import TlsFlags
from phalanx.cli.status import render_shards
from phalanx.client import DEFAULT_ADDRESS
from phalanx.errors import ConfigError, PhalanxError
from phalanx.host.flags import add_flags, check_flags, flag, read_flags
from phalanx.net.operator_proofs import call_with_proof
from phalanx.protos import CHANNEL_OPTIONS
from phalanx.protos import shard_pb2 as pb
from phalanx.protos.shard_pb2_grpc import RosterServiceStub

_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["RosterService"].full_name
_ACTIONS = {
    "list": "show the ranks, the standbys and what is missing",
    "add": "attach a running `phalanx shard`, which fills a missing rank or becomes a standby",
    "drain": "move a shard's rank to a standby, or shrink the group, and then forget the shard",
}


@dataclass(frozen=True)
class ShardsFlags(TlsFlags):
    address: str = flag(DEFAULT_ADDRESS, "the scheduler's gRPC HOST:PORT")
    shard_secret: str | None = flag(None, "the scheduler's; an API key will not do", secret=True)
    timeout_s: float = flag(600, "stop waiting after this long; the scheduler carries on", minimum=0.1)
    json: bool = flag(False, "print JSON")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, summary in _ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name != "list":
            action.add_argument("shard", metavar="ADDRESS", help="the shard's HOST:PORT, as the scheduler reaches it")
        add_flags(action, ShardsFlags)


def run(arguments: argparse.Namespace) -> int:
    check_flags(flags := ShardsFlags(**read_flags(ShardsFlags, arguments)))
    if not flags.shard_secret:
        raise ConfigError("This needs the shard secret; set --shard-secret-file or PHALANX_SHARD_SECRET.")
    if tls := flags.chosen_tls():
        channel = grpc.secure_channel(flags.address, tls.channel_credentials(), CHANNEL_OPTIONS)
    else:
        channel = grpc.insecure_channel(flags.address, CHANNEL_OPTIONS)
    stub, secret = RosterServiceStub(channel), flags.shard_secret

    def call(method: str, request: Any) -> Any:
        return call_with_proof(stub, f"/{_SERVICE_NAME}/{method}", request, secret, flags.timeout_s)

    with channel:
        try:
            if arguments.action == "add":
                call("AddShard", pb.AddShardRequest(address=arguments.shard))
            elif arguments.action == "drain":
                call("DrainShard", pb.DrainShardRequest(address=arguments.shard))
            group = json.loads(call("ListShards", pb.ListShardsRequest()).status_json)
        except grpc.RpcError as error:
            raise PhalanxError(_explain(error, flags)) from None
    print(json.dumps(group, indent=2) if flags.json else "\n".join(render_shards(group)))
    return 0


def _explain(error: grpc.RpcError, flags: ShardsFlags) -> str:
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return f"It was not done within {flags.timeout_s:g} s, and may yet be; see `phalanx shards list`."
    # A scheduler asks for no API key here.
    if error.code() == grpc.StatusCode.UNIMPLEMENTED or (error.details() or "").startswith("The API key"):
        return f"{flags.address} is not a scheduler's gRPC port; set --address. A gateway has no shards of its own."
    return f"{flags.address}: {error.details()}"
