"""The ways in which ranks exchange activations."""

from collections.abc import Sequence

from phalanx.kernels.ops import Ops
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.gloo import GlooGroup
from phalanx.shard.collectives.group import Group
from phalanx.shard.collectives.one_shot import OneShotGroup


def new_group(transport: int, ops: Ops, rank: int, peers: Sequence[str]) -> Group:
    match transport:
        case pb.TRANSPORT_SHARED_BUFFER:
            # Importable only where the native kernels are, and the scheduler chooses it only there.
            from phalanx.kernels.cpu.ops import CpuOps
            from phalanx.shard.collectives.shared_buffer import SharedBufferGroup

            assert isinstance(ops, CpuOps)
            return SharedBufferGroup(ops, rank, len(peers))
        case pb.TRANSPORT_GLOO:
            return GlooGroup(rank, peers)
        case pb.TRANSPORT_NCCL:
            return OneShotGroup(ops.device, rank, peers, ops.deterministic)
    return Group()
