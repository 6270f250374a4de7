"""Assembles and runs a scheduler process."""

import asyncio
import contextlib
import gc
import os
import threading
from collections.abc import Callable, Sequence

from phalanx.errors import ConfigError
from phalanx.host.processes import on_stop_signals
from phalanx.protos import MAX_MESSAGE_BYTES
from phalanx.scheduler.api.fleet.relayed_call import ReplicaParts
from phalanx.scheduler.api.fleet.service import FleetService
from phalanx.scheduler.api.frontends import OneFrontend
from phalanx.scheduler.api.grpc.roster import add_roster_service
from phalanx.scheduler.api.ports import Ports, keep_transformers_light, tune_interpreter
from phalanx.scheduler.config import Config, ModelConfig
from phalanx.scheduler.frontend.frontend import Frontend
from phalanx.scheduler.group import events
from phalanx.scheduler.loading import load_models
from phalanx.scheduler.runtime.driver import MOST_ADDED_SHARDS, Driver
from phalanx.scheduler.runtime.link import Endpoint


async def run(
    config: Config,
    endpoints: Sequence[Endpoint],
    max_message_bytes: int = MAX_MESSAGE_BYTES,
    on_stop: Callable[[Callable[[], object]], object] = on_stop_signals,
) -> int:
    """Takes over the process, and returns its exit code. `on_stop` is given the function that starts a drain."""
    loop = asyncio.get_running_loop()
    tune_interpreter()
    point_at_hub(config.model)
    flags = config.server
    calls = 2 * config.batch.max_queued_requests + (config.batch.max_num_seqs or 0)
    addable = MOST_ADDED_SHARDS if flags.shard_secret else 0
    shards = config.device.tensor_parallel_size + config.recovery.standby + addable
    ports = Ports(flags, calls, shards, max_message_bytes)

    async def set_ready(ready: bool) -> None:
        if ready:
            frontend.prompts.start()
        gateways.announce()
        await ports.set_ready(ready)

    driver = Driver(config, endpoints, set_ready)
    driver.log.addresses = ports.addresses
    frontend = Frontend(config, driver, driver.pacer, driver.counters)
    add_roster_service(ports.grpc, flags, driver)
    gateways = FleetService(ReplicaParts(frontend, driver, driver.counters), ports.access.keys)
    gateways.add_to(ports.grpc)
    driver.on_change = gateways.announce
    async with ports.serve(OneFrontend(frontend), driver.log.incidents):
        on_stop(lambda: driver.on_event(events.Stop()))
        ports.log_start(model=config.model.name, shards=config.device.tensor_parallel_size)
        threading.Thread(target=_load_model, args=(config, driver, loop), name="model", daemon=True).start()
        code = await driver.run()
        await gateways.close()
        return code


def point_at_hub(config: ModelConfig) -> None:
    """Must run before huggingface_hub is imported, here or in a shard that this process starts."""
    if config.download_dir:
        os.environ["HF_HUB_CACHE"] = os.path.abspath(os.path.expanduser(config.download_dir))
    if config.hf_token:
        os.environ["HF_TOKEN"] = config.hf_token


def _load_model(config: Config, driver: Driver, loop: asyncio.AbstractEventLoop) -> None:
    keep_transformers_light()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # The import makes little garbage, and looking for it takes a fifth of the time.
    gc.disable()
    # The loop is closed if the server was stopped meanwhile.
    with contextlib.suppress(RuntimeError):
        try:
            loop.call_soon_threadsafe(driver.on_model, *load_models(config))
        except ConfigError as error:
            loop.call_soon_threadsafe(driver.on_event, events.CannotStart(str(error)))
        except Exception as error:
            loop.call_soon_threadsafe(driver.crash, error)
        finally:
            gc.freeze()
            gc.enable()
