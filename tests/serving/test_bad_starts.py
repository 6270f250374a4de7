"""A start that cannot work ends with one line that names the cause."""

import json
import os
import shutil
import socket

import psutil
import pytest
import torch

from tests.commands import phalanx


def only_error(deployment, server):
    assert server.wait() == 1
    (line,) = server.complaints()
    assert "exception" not in line
    assert deployment.leftovers() == []
    return line["event"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve"], "Name a model"),
        (["serve", "m", "-tp", "0"], "--tensor-parallel-size is 0"),
        (["serve", "m", "--dtype", "int3"], "--dtype is 'int3'"),
        (["serve", "m", "--drain-timeout", "nan"], "--drain-timeout is nan"),
        (["serve", "m", "--port", "70000"], "--port is 70000"),
        (["serve", "m", "--no-such-flag"], "--no-such-flag"),
        (["scheduler", "m"], "--shards"),
        (["scheduler", "m", "--shards", "localhost"], "write HOST:PORT"),
        (["scheduler", "m", "--shards", "localhost:1,localhost:1"], "twice"),
        (["scheduler", "m", "--shards", "localhost:1", "-tp", "2"], "need more shards"),
        (["shard", "--listen", "50061"], "write HOST:PORT"),
        (["bench", "latency", "--output-json", "/no/such/folder/x"], "Cannot write"),
        (["bench", "faults", "--suites", "nope"], "--suites has 'nope'"),
    ],
)
def test_bad_flags(arguments, cause):
    result = phalanx(*arguments)
    assert result.returncode in (1, 2)
    (line,) = result.stderr.splitlines()
    assert cause in line


def test_flags_come_from_the_environment_and_the_command_line_wins():
    environment = {**os.environ, "PHALANX_MAX_NUM_SEQS": "many", "PHALANX_STEP_TIMEOUT": "0"}
    assert "PHALANX_MAX_NUM_SEQS is 'many'" in phalanx("serve", "m", env=environment).stderr
    assert "--step-timeout is 0.0" in phalanx("serve", "m", "--max-num-seqs", 1, env=environment).stderr


@pytest.mark.parametrize("flag", ["--port", "--grpc-port", "--listen"])
def test_a_port_in_use(flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        command = ["serve", "m", "--port", 0, "--grpc-port", 0, flag, port]
        result = phalanx(*(["shard", flag, f"127.0.0.1:{port}"] if flag == "--listen" else command))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert f"127.0.0.1:{port}: Address already in use. Change {flag}" in line


def test_no_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        for result in (phalanx("generate", "Hi", "--address", address), phalanx("status", "--url", address)):
            (line,) = result.stderr.splitlines()
            assert result.returncode == 1
            assert address in line


def edit_config(**changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return edit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "is not a folder"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot read"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: os.truncate(folder / "model.safetensors", 50_000), "damaged or incomplete"),
        (edit_config(num_hidden_layers=2), "has model.layers.2.input_layernorm.weight, "),
        (edit_config(model_type="mamba"), "'mamba' is not supported"),
        (edit_config(intermediate_size=192), "config.json calls for [192, 96]"),
    ],
)
def test_a_bad_model(deployment, shards, tiny, tmp_path, damage, cause):
    folder = shutil.copytree(tiny, tmp_path / "model")
    damage(folder)
    assert cause in only_error(deployment, deployment.scheduler(folder, shards.addresses(1)))
    assert deployment.crash_reports() == []


def test_more_shards_than_gpus(deployment, tiny):
    gpus = torch.cuda.device_count()
    error = only_error(deployment, deployment.serve(tiny, "--device", "cuda", "-tp", gpus + 1))
    assert f"shards: {gpus + 1}, GPUs: {gpus}" in error


def test_a_cache_too_small_for_the_context(deployment, shards, tiny):
    server = deployment.scheduler(
        tiny, shards.addresses(1), "--max-model-len", 4096, "--kv-cache-memory-bytes", 100_000
    )
    assert "lower --max-model-len, or raise --kv-cache-memory-bytes" in only_error(deployment, server)


def test_a_cache_too_large_for_the_machine(deployment, tiny):
    server = deployment.serve(tiny, "--num-gpu-blocks-override", 2**26)
    # Whether the kernel overcommits or not.
    psutil.Process(server.wait_for(lambda: server.log(event="Rank 0 is starting"), "a worker")[0]["pid"]).rlimit(
        psutil.RLIMIT_AS, (64 << 30,) * 2
    )
    assert "Cannot allocate a KV cache" in only_error(deployment, server)
