"""The model's files change under a running server. No weights are held, so that each recovery reads the files."""

import os
import shutil
import signal

import psutil
import pytest

from tests.commands import phalanx, shard_address
from tests.models import save_tiny_llama

RELOAD = "--no-hold-weights"


def answer(server):
    with server.client() as client:
        response = client.generate("Hello", max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)
    return response.weights_id, list(response.token_ids), [entry.logprob for entry in response.logprobs]


def kill(server, pid):
    epoch = server.status()["epoch"]
    os.kill(pid, signal.SIGKILL)
    return epoch + 1


def flip_a_bit(path):
    """Of the final norm, which every rank reads. The file keeps its size and its modification time."""
    before = path.stat()
    with path.open("r+b") as file:
        at = before.st_size - 3
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_server_recovers_on_its_own_version_after_the_link_has_moved_and_the_files_are_gone(
    deployment, tiny, tmp_path
):
    (link := tmp_path / "current").symlink_to(shutil.copytree(tiny, tmp_path / "v1"))
    save_tiny_llama(tmp_path / "v2", initializer_range=0.1)
    server = deployment.serve(link, RELOAD)
    weights_id = server.wait_serving()["weights_id"]
    assert (expected := answer(server))[0] == weights_id
    link.unlink()
    link.symlink_to(tmp_path / "v2")
    shutil.rmtree(tmp_path / "v1")
    # The whole shard, so that only the scheduler is left to hold the files.
    server.wait_serving(kill(server, psutil.Process(server.worker(0)).ppid()))
    assert answer(server) == expected


@pytest.mark.slow
def test_an_edited_file_stops_neither_a_healthy_group_nor_gets_into_one(deployment, tiny, tmp_path):
    path = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    addresses = [shard_address(shard) for shard in (deployment.shard(), deployment.shard())]
    server = deployment.scheduler(path.parent, addresses, "--min-shards", 1, "--shrink-after", 600, RELOAD)
    server.wait_serving()
    expected = answer(server)

    def drain():
        return phalanx("shards", "drain", addresses[1], "--address", server.address("grpc"), env=deployment.environment)

    flip_a_bit(path)
    assert "has other values of model.norm.weight" in drain().stderr
    assert (server.status()["epoch"], answer(server)) == (1, expected)

    epoch = kill(server, server.worker(1))
    (refusal, *_) = server.wait_for(
        lambda: [e for e in server.log(level="error") if "began" in e["event"]], "a refusal"
    )
    assert f"rank 1: The server began with the weights {expected[0]}" in refusal["event"]
    flip_a_bit(path)
    server.wait_serving(epoch)
    assert answer(server) == expected

    shutil.rmtree(path.parent)
    assert drain().returncode == 0
    assert (len(server.wait_serving()["shards"]), answer(server)) == (1, expected)


@pytest.mark.slow
def test_a_standby_takes_over_with_files_that_are_gone(deployment, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    server = deployment.serve(folder, "-tp", 2, "--standby", 1, RELOAD)
    server.wait_serving(standbys=1)
    expected = answer(server)
    shutil.rmtree(folder)
    for rank in (0, 1):
        server.wait_serving(kill(server, server.worker(rank)), standbys=1)
        assert answer(server) == expected
