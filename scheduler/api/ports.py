"""The gRPC, HTTP and health ports of a scheduler or a gateway, with every API on them."""

import asyncio
import contextlib
import functools
import gc
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Sequence

from phalanx.errors import ConfigError, first_line
from phalanx.host.descriptors import MOST_CONNECTIONS, connections_per_port
from phalanx.host.logs import log
from phalanx.host.processes import STOP_SIGNALS
from phalanx.net import rpc
from phalanx.net.addresses import join_address, listen
from phalanx.protos import MAX_MESSAGE_BYTES, inference_pb2_grpc
from phalanx.scheduler.api.access import Access
from phalanx.scheduler.api.frontends import Frontends
from phalanx.scheduler.api.grpc.admin import add_admin_service
from phalanx.scheduler.api.grpc.crowds import Crowds
from phalanx.scheduler.api.grpc.records import recorded
from phalanx.scheduler.api.grpc.service import SERVICE_NAME, InferenceService
from phalanx.scheduler.api.http.server import HttpServer
from phalanx.scheduler.api.start import Start
from phalanx.scheduler.api.vllm import add_vllm_service
from phalanx.scheduler.config import ServerConfig
from phalanx.scheduler.telemetry.group_log import Incident

_HEALTH_CONNECTIONS = 64
_SLOW_READERS_S = 2
_LAST_WORDS_S = 0.1
"""The time for final responses to reach clients. It is short, because an open health watch uses all of it."""


class Ports:
    """Binds its ports at once, so that a taken port is found early. Add other services to `grpc`, then `serve`."""

    def __init__(self, flags: ServerConfig, calls: int, peers: int, max_message_bytes: int = MAX_MESSAGE_BYTES) -> None:
        """Descriptors are kept for `calls` open calls on each port, and for links to `peers` shards or replicas."""
        set_aside = 0 if flags.health_port is None else _HEALTH_CONNECTIONS
        self.max_connections = connections_per_port(2, max(MOST_CONNECTIONS, calls), peers, set_aside)
        self._flags = flags
        self._listeners = {"http": listen(flags.host, flags.port, "--port")}
        if flags.health_port is not None:
            self._listeners["health"] = listen(flags.host, flags.health_port, "--health-port")
        self.access = access = Access(flags, self._listeners["http"].getsockname()[0])
        rules = rpc.Rules(
            self.max_connections,
            access.keys,
            access.certificates.grpc_credentials() if access.certificates else None,
            access.pages,
            send_timeout_s=flags.send_timeout_s,
            max_message_bytes=max_message_bytes,
        )
        self.grpc = rpc.Server(flags.host, flags.grpc_port, SERVICE_NAME, "--grpc-port", rules)
        self._start = Start(flags.wait_for_start_s)
        self.addresses = {
            "grpc": join_address(flags.host, self.grpc.port),
            **{name: join_address(flags.host, each.getsockname()[1]) for name, each in self._listeners.items()},
        }

    def log_start(self, **fields: object) -> None:
        """Tools read the ports from this line. `fields` say what the process serves."""
        log.info("Starting", **fields, max_connections=self.max_connections, **self.addresses)
        if ignored := self._flags.ignored_flags:
            log.info("These flags of vLLM's have no effect here", flags=" ".join(ignored))

    async def set_ready(self, ready: bool) -> None:
        if ready:
            self._start.end(is_ready=True)
        await self.grpc.set_ready(ready)

    @contextlib.asynccontextmanager
    async def serve(self, frontends: Frontends, incidents: Sequence[Incident]) -> AsyncIterator[None]:
        """Answers calls until its block ends. It then closes `frontends`, and the process ignores stop signals.

        `incidents` become events in the traces of the calls that were open.
        """
        stop_tracing = _start_tracing(frontends, incidents)
        self.grpc.around_refusal = functools.partial(recorded, frontends.call_log)
        crowds = Crowds(lambda: frontends.open_calls)

        async def before_call() -> None:
            await self._start.wait()
            await crowds.join()

        self.grpc.before_call = before_call
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(InferenceService(frontends), self.grpc.grpc)
        add_vllm_service(self.grpc, frontends)
        if self.access.admin_key:
            add_admin_service(self.grpc, frontends, self.access.admin_key)
        await self.grpc.start()
        most = {"http": self.max_connections, "health": _HEALTH_CONNECTIONS}
        http_servers = [
            HttpServer(frontends, self._start, self.access, listener, most[name], only_health=name == "health")
            for name, listener in self._listeners.items()
        ]
        http = asyncio.gather(*(server.serve([]) for server in http_servers))
        watching = asyncio.create_task(self.access.watch_files())
        try:
            yield
        finally:
            watching.cancel()
            self._start.end(is_ready=False)
            await frontends.close(_SLOW_READERS_S)
            for server in http_servers:
                server.stop()
            await asyncio.gather(self.grpc.stop(_LAST_WORDS_S), http)
            for number in STOP_SIGNALS:
                asyncio.get_running_loop().remove_signal_handler(number)
                signal.signal(number, signal.SIG_IGN)
            stop_tracing()


def tune_interpreter() -> None:
    """For a process whose event loop handles every token."""
    # A step makes and frees objects for each token. At Python's threshold of 700, GC is half of a step's cost.
    gc.set_threshold(20_000)
    # The loop gives up the GIL dozens of times a step. A thread that renders a chat would keep it for 5 ms each time.
    sys.setswitchinterval(0.0005)


def keep_transformers_light() -> None:
    """Call this before transformers is imported. It imports torch if it can, which costs seconds and much memory."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def _start_tracing(frontends: Frontends, incidents: Sequence[Incident]) -> Callable[[], None]:
    if not (endpoint := frontends.flags.otlp_traces_endpoint):
        return lambda: None
    try:
        from phalanx.scheduler.telemetry.tracing import Tracer

        tracer = Tracer(endpoint, next(iter(frontends.names()), ""), incidents)
    except ImportError as error:
        advice = "--otlp-traces-endpoint needs the extra `tracing`: pip install 'phalanx[tracing]'"
        raise ConfigError(f"{advice} ({first_line(error)}).") from None
    frontends.call_log.trace = tracer.trace
    return tracer.close
