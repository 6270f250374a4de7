"""vllm.grpc.engine.VllmEngine, which gateways speak. Its stubs come with the extra `vllm-grpc`."""

import importlib.util

from phalanx.errors import first_line
from phalanx.host.logs import log
from phalanx.net import rpc
from phalanx.scheduler.api.frontends import Frontends


def add_vllm_service(server: rpc.Server, frontends: Frontends) -> None:
    """Does nothing without the extra."""
    if not importlib.util.find_spec("smg_grpc_proto"):
        return
    try:
        from phalanx.scheduler.api.vllm.service import SERVICE_NAME, VllmEngine, stubs
    # Stubs refuse to load under an older grpcio or protobuf than made them, each with an error of its own.
    except Exception as error:
        log.warning(f"vLLM's gRPC service is off, since smg-grpc-proto does not load: {first_line(error)}")
        return
    stubs.add_VllmEngineServicer_to_server(VllmEngine(frontends), server.grpc)
    server.service_names.append(SERVICE_NAME)
