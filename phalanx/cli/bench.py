"""phalanx bench"""

import argparse
import dataclasses
import sys

from phalanx.bench import load, speed
from phalanx.bench.deployment import Deployment
from phalanx.bench.faults import suites
from phalanx.bench.faults.setting import Setting
from phalanx.bench.results import check_writable, write_results
from phalanx.host.flags import add_flags, check_flags, flag_fields, read_flags, variable_name, without_secrets
from phalanx.host.processes import interrupt_on_stop_signals
from phalanx.net import event_loop
from phalanx.net.api_keys import first_key
from phalanx.scheduler.config import Config

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BENCHMARKS = {
    "latency": (speed.Latency, "time one batch of requests at a time"),
    "throughput": (speed.Throughput, "keep a number of requests open, and count tokens a second"),
    "serve": (load.Load, "load any OpenAI-compatible server, or ours over gRPC"),
    "faults": (Setting, "break real shards under load, and time what follows"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", metavar="BENCHMARK", required=True)
    for name, (flags, summary) in _BENCHMARKS.items():
        benchmark = benchmarks.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        default = "the server's first" if name == "serve" else _DEFAULT_MODEL
        benchmark.add_argument("model", nargs="?", metavar="MODEL", help=f"default: {default}")
        benchmark.add_argument("--model", dest="named_model", metavar="MODEL", help="the same")
        add_flags(benchmark, flags)
        if name not in ("faults", "serve"):
            add_flags(benchmark, Config)


def run(arguments: argparse.Namespace) -> int:
    # So that the servers we start are stopped on the way out.
    interrupt_on_stop_signals()
    model = (named := arguments.model or arguments.named_model) or _DEFAULT_MODEL
    kind, _ = _BENCHMARKS[arguments.benchmark]
    flags = kind(**read_flags(kind, arguments))
    check_flags(flags)
    check_writable(flags.output_json)
    if isinstance(flags, Setting):
        return suites.run(flags, model)
    if isinstance(flags, load.Load):
        results = event_loop.run(load.measure(flags, named))
        print(speed.render(results))
        write_results(flags.output_json, "serve", without_secrets(flags, dataclasses.asdict(flags)), results)
        return int(bool(results["failed"]))

    server_flags = read_flags(Config, arguments)
    Config.of(model, **server_flags)
    texts = {name: " ".join(value) if isinstance(value, tuple) else str(value) for name, value in server_flags.items()}
    variables = {variable_name(f): texts[f.name] for f in flag_fields(Config) if f.name in texts}
    with Deployment(variables) as deployment:
        if not (address := flags.address):
            print(f"Starting a server for {model}", file=sys.stderr)
            server = deployment.serve(model)
            server.wait_serving(timeout_s=float("inf"))
            address = server.address("grpc")
        results = event_loop.run(speed.measure(flags, address, first_key(server_flags.get("api_key", ()))))
    print(speed.render(results))
    write_results(
        flags.output_json,
        arguments.benchmark,
        dataclasses.asdict(flags) | without_secrets(Config, server_flags),
        results,
    )
    return 0
