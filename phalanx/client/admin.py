"""The client for the calls that change a server."""

import os
from collections.abc import Sequence
from typing import Any, Self

import grpc

from phalanx.client.attempts import Attempts
from phalanx.client.messages import message_of
from phalanx.client.routes import DEFAULT_ADDRESS, Routes
from phalanx.errors import ConfigError
from phalanx.net.tls import Tls
from phalanx.protos import inference_pb2 as pb
from phalanx.protos.inference_pb2_grpc import AdminServiceStub

Folder = str | os.PathLike[str]
"""A folder as the server sees it, or a name on the hub."""


class AdminClient:
    """Calls one scheduler, or one gateway for its whole fleet. No call is made twice. Safe to share between threads."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, admin_key: str, tls: Tls | bool | None = None, model: str | None = None
    ) -> None:
        """Only a gateway whose replicas serve several models needs `model`."""
        self.address, self.model = address, model
        self._routes = Routes(grpc, address, admin_key, tls)
        if len(self._routes.order()) > 1:
            self.close()
            raise ConfigError(f"{address!r} may stand for several servers; give one HOST:PORT, such as a gateway's.")
        self._stub = AdminServiceStub(self._routes.direct[0].channel)

    def load_adapter(self, name: str, path: Folder, *, replace: bool = False, timeout_s: float | None = None) -> None:
        request = message_of(pb.LoadAdapterRequest, name=name, path=path, replace=replace, model=self.model)
        self._call("LoadAdapter", request, timeout_s)

    def unload_adapter(self, name: str, *, timeout_s: float | None = None) -> None:
        self._call("UnloadAdapter", message_of(pb.UnloadAdapterRequest, name=name), timeout_s)

    def update_weights(self, model_path: Folder, *, timeout_s: float | None = None) -> str:
        """Returns the new `weights_id`, once new requests get those weights."""
        request = message_of(pb.UpdateWeightsRequest, model_path=model_path, model=self.model)
        return str(self._call("UpdateWeights", request, timeout_s).weights_id)

    def sleep(self, level: int = 1, mode: str | None = None, *, timeout_s: float | None = None) -> None:
        self._call("Sleep", message_of(pb.SleepRequest, level=level, mode=mode), timeout_s)

    def wake_up(self, tags: Sequence[str] | None = None, *, timeout_s: float | None = None) -> None:
        self._call("WakeUp", message_of(pb.WakeUpRequest, tags=tags), timeout_s)

    def is_sleeping(self, *, timeout_s: float | None = None) -> bool:
        return bool(self._call("IsSleeping", pb.IsSleepingRequest(), timeout_s).is_sleeping)

    def close(self) -> None:
        self._routes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, request: Any, timeout_s: float | None) -> Any:
        attempts = Attempts(self._routes, timeout_s, failover_s=0)
        try:
            return getattr(self._stub, method)(request, **attempts.options)
        except grpc.RpcError as failure:
            if failure.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise ConfigError(
                    f"The server at {self.address} takes no changes; start it with --admin-key."
                ) from None
            raise attempts.error_of(failure) from failure
