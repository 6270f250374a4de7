"""phalanx plan"""

import argparse
import json
from dataclasses import asdict, dataclass

from phalanx.cli import serve
from phalanx.cli.plan.report import describe_plan
from phalanx.errors import ConfigError
from phalanx.host import logs
from phalanx.host.flags import add_flags, flag, read_flags
from phalanx.planning.inputs import read_gpu_memory
from phalanx.planning.plan import Plan
from phalanx.scheduler import server
from phalanx.scheduler.config import Config


@dataclass(frozen=True)
class PlanFlags:
    gpu_memory: str | None = flag(
        None, "each GPU's memory as it is sold, such as 80G, or exactly, such as 81559MiB (default: check no memory)"
    )
    json: bool = flag(False, "print the plan as JSON, even if the model will not run")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, PlanFlags)
    serve.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    flags = PlanFlags(**read_flags(PlanFlags, arguments))
    try:
        plan = _plan(arguments, flags)
    except ConfigError as error:
        plan = Plan(arguments.model or arguments.model_flag or "", reason=str(error))
    if flags.json:
        print(json.dumps(asdict(plan), indent=2))
    elif plan.ranks:
        print(describe_plan(plan))
    if plan.reason:
        raise ConfigError(plan.reason)
    return 0


def _plan(arguments: argparse.Namespace, flags: PlanFlags) -> Plan:
    settings = serve.read_settings(arguments)
    if serve.data_parallel_size(arguments) > 1:
        raise ConfigError("A plan is of one group; leave --data-parallel-size out, and multiply its GPUs by that size.")
    if chooses_size := "tensor_parallel_size" not in settings:
        settings.pop("min_shards", None)
    config = Config.of(**settings)
    gpu_bytes = None if flags.gpu_memory is None else read_gpu_memory(flags.gpu_memory)
    logs.configure(config.server.log_level)
    server.point_at_hub(config.model)
    # Only now, so that --help and a wrong flag do not wait for torch.
    from phalanx.planning.planner import make_plan

    return make_plan(config, gpu_bytes, chooses_size)
