"""Assembles and runs a scheduler process."""

import asyncio
import contextlib
import functools
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence

from phalanx.errors import ConfigError, first_line
from phalanx.host.descriptors import MOST_CONNECTIONS, connections_per_port
from phalanx.host.logs import log
from phalanx.host.processes import STOP_SIGNALS, on_stop_signals
from phalanx.net import rpc
from phalanx.net.addresses import join_address, listen
from phalanx.protos import MAX_MESSAGE_BYTES, inference_pb2_grpc
from phalanx.scheduler.api.access import Access
from phalanx.scheduler.api.grpc.records import recorded
from phalanx.scheduler.api.grpc.roster import add_roster_service
from phalanx.scheduler.api.grpc.service import SERVICE_NAME, InferenceService
from phalanx.scheduler.api.http.server import HttpServer
from phalanx.scheduler.api.start import Start
from phalanx.scheduler.api.vllm import add_vllm_service
from phalanx.scheduler.config import Config, ModelConfig
from phalanx.scheduler.frontend.frontend import Frontend
from phalanx.scheduler.group import events
from phalanx.scheduler.loading import load_model
from phalanx.scheduler.runtime.driver import MOST_ADDED_SHARDS, Driver
from phalanx.scheduler.runtime.link import Endpoint

_HEALTH_CONNECTIONS = 64
_SLOW_READERS_S = 2
_LAST_WORDS_S = 0.1
"""The time for final responses to reach clients. It is short, because an open health watch uses all of it."""


async def run(config: Config, endpoints: Sequence[Endpoint], max_message_bytes: int = MAX_MESSAGE_BYTES) -> int:
    """Takes over the process, and returns its exit code."""
    loop = asyncio.get_running_loop()
    # A step makes and frees objects for each token. At Python's threshold of 700, GC is half of a step's cost.
    gc.set_threshold(20_000)
    # The loop gives up the GIL dozens of times a step. A thread that renders a chat would keep it for 5 ms each time.
    sys.setswitchinterval(0.0005)
    point_at_hub(config.model)
    flags = config.server
    max_connections = _connections_per_port(config)
    listeners = {"http": listen(flags.host, flags.port, "--port")}
    if flags.health_port is not None:
        listeners["health"] = listen(flags.host, flags.health_port, "--health-port")
    access = Access(flags, listeners["http"].getsockname()[0])
    rules = rpc.Rules(
        max_connections,
        access.keys,
        access.certificates.grpc_credentials() if access.certificates else None,
        access.pages,
        send_timeout_s=flags.send_timeout_s,
        max_message_bytes=max_message_bytes,
    )
    grpc_server = rpc.Server(flags.host, flags.grpc_port, SERVICE_NAME, "--grpc-port", rules)
    start = Start(flags.wait_for_start_s)

    async def set_ready(ready: bool) -> None:
        if ready:
            start.end(is_ready=True)
            frontend.prompts.start()
        await grpc_server.set_ready(ready)

    driver = Driver(config, endpoints, set_ready)
    frontend = Frontend(config, driver, driver.pacer, driver.counters)
    stop_tracing = _start_tracing(driver, frontend)
    grpc_server.around_refusal = functools.partial(recorded, frontend.call_log)
    grpc_server.before_call = start.wait
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(InferenceService(frontend), grpc_server.grpc)
    add_vllm_service(grpc_server, frontend)
    add_roster_service(grpc_server, flags, driver)
    await grpc_server.start()
    http_servers = [HttpServer(frontend, start, access, listeners["http"], max_connections, only_health=False)]
    if "health" in listeners:
        health = listeners["health"]
        http_servers.append(HttpServer(frontend, start, access, health, _HEALTH_CONNECTIONS, only_health=True))
    http = asyncio.gather(*(server.serve([]) for server in http_servers))
    driver.log.addresses = {
        "grpc": join_address(flags.host, grpc_server.port),
        **{name: join_address(flags.host, listener.getsockname()[1]) for name, listener in listeners.items()},
    }
    on_stop_signals(lambda: driver.on_event(events.Stop()))
    log.info(
        "Starting",
        model=config.model.name,
        shards=config.device.tensor_parallel_size,
        max_connections=max_connections,
        **driver.log.addresses,
    )
    if flags.ignored_flags:
        log.info("These flags of vLLM's have no effect here", flags=" ".join(flags.ignored_flags))

    threading.Thread(target=_load_model, args=(config.model, driver, loop), name="model", daemon=True).start()
    watching = asyncio.create_task(access.watch_files())
    try:
        return await driver.run()
    finally:
        watching.cancel()
        start.end(is_ready=False)
        await frontend.close(_SLOW_READERS_S)
        for server in http_servers:
            server.stop()
        await asyncio.gather(grpc_server.stop(_LAST_WORDS_S), http)
        for number in STOP_SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)
        stop_tracing()


def point_at_hub(config: ModelConfig) -> None:
    """Must run before huggingface_hub is imported, here or in a shard that this process starts."""
    if config.download_dir:
        os.environ["HF_HUB_CACHE"] = os.path.abspath(os.path.expanduser(config.download_dir))
    if config.hf_token:
        os.environ["HF_TOKEN"] = config.hf_token


def _connections_per_port(config: Config) -> int:
    wanted = max(MOST_CONNECTIONS, 2 * config.batch.max_queued_requests + (config.batch.max_num_seqs or 0))
    set_aside = 0 if config.server.health_port is None else _HEALTH_CONNECTIONS
    addable = MOST_ADDED_SHARDS if config.server.shard_secret else 0
    shards = config.device.tensor_parallel_size + config.recovery.standby + addable
    return connections_per_port(2, wanted, shards, set_aside)


def _start_tracing(driver: Driver, frontend: Frontend) -> Callable[[], None]:
    if not (endpoint := frontend.config.server.otlp_traces_endpoint):
        return lambda: None
    try:
        from phalanx.scheduler.telemetry.tracing import Tracer

        tracer = Tracer(endpoint, frontend.config.model.served_names[0], driver.log.incidents)
    except ImportError as error:
        advice = "--otlp-traces-endpoint needs the extra `tracing`: pip install 'phalanx[tracing]'"
        raise ConfigError(f"{advice} ({first_line(error)}).") from None
    frontend.call_log.trace = tracer.trace
    return tracer.close


def _load_model(config: ModelConfig, driver: Driver, loop: asyncio.AbstractEventLoop) -> None:
    # transformers imports torch if it can, which costs seconds and hundreds of megabytes.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # The import makes little garbage, and looking for it takes a fifth of the time.
    gc.disable()
    # The loop is closed if the server was stopped meanwhile.
    with contextlib.suppress(RuntimeError):
        try:
            loop.call_soon_threadsafe(driver.on_model, *load_model(config))
        except ConfigError as error:
            loop.call_soon_threadsafe(driver.on_event, events.CannotStart(str(error)))
        except Exception as error:
            loop.call_soon_threadsafe(driver.crash, error)
        finally:
            gc.freeze()
            gc.enable()
