"""A server takes new weights while its streams go on."""

import contextlib
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from phalanx.bench.faults.streams import Streams, undisturbed, varied_calls
from phalanx.client import AdminClient
from phalanx.errors import PhalanxError
from phalanx.shard.service.worker_process import WORKER_MODULE_VARIABLE
from tests.failures.test_changed_files import answer, kill
from tests.updates import gated_worker

KEY = "an-admin-key-for-tests"
CALLS = varied_calls(3, max_tokens=2000)


class Drill:
    def __init__(self, deployment, tiny, tmp_path, *flags):
        self.gates, self._tiny, self._folder = tmp_path, tiny, tmp_path / "checkpoint"
        deployment.environment |= {WORKER_MODULE_VARIABLE: gated_worker.__name__, "PHALANX_ADMIN_KEY": KEY}
        deployment.environment |= {
            gated_worker.GATES_VARIABLE: str(tmp_path),
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        self.server = deployment.serve(shutil.copytree(tiny, self._folder), *flags)
        self.server.wait_serving()

    def update(self, factor, spoil=lambda tensors: None):
        """Replaces the folder that is being served, as a trainer does. Returns the new id."""
        tensors = {name: factor * tensor for name, tensor in load_file(self._tiny / "model.safetensors").items()}
        spoil(tensors)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        shutil.copy(self._tiny / "config.json", self._folder)
        save_file(tensors, self._folder / "model.safetensors")
        with AdminClient(self.server.address("grpc"), admin_key=KEY) as admin:
            return admin.update_weights(self._folder, timeout_s=240)

    def delete_folder(self):
        shutil.rmtree(self._folder)

    @contextlib.contextmanager
    def gate(self, name):
        (self.gates / name).touch()
        yield
        (self.gates / name).unlink()

    @contextlib.contextmanager
    def open_streams(self, judge):
        """They are open for the whole block, and must then end with the bits that they would have had anyway."""
        with contextlib.ExitStack() as cleanup:
            with self.gate("slow"):
                (streams := cleanup.enter_context(Streams(self.server, CALLS))).wait_for_tokens(2)
                yield
                assert not any(stream.ended for stream in streams.all)
            assert judge(streams.finish()) == {"requests": len(CALLS), "failed": 0, "changed": 0}


def spoil_the_last_rank(tensors):
    tensors["model.layers.2.mlp.up_proj.weight"][-1, -1] = torch.nan


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(("-tp", 2), marks=pytest.mark.slow),
        pytest.param(("-tp", 1), marks=pytest.mark.large),
        pytest.param(("-tp", 2, "--no-hold-weights"), marks=pytest.mark.large),
        pytest.param(("-tp", 1, "-q", "int8"), marks=pytest.mark.large),
    ],
    ids=str,
)
def test_streams_keep_their_weights_through_a_refusal_an_update_and_kills(deployment, tiny, tmp_path, flags):
    drill = Drill(deployment, tiny, tmp_path, *flags)
    server, first = drill.server, answer(drill.server)
    second_id, second = drill.update(1.25), answer(server)
    assert second[0] == second_id != first[0] and second[1:] != first[1:]
    judge = undisturbed(server, CALLS)

    with drill.open_streams(judge), ThreadPoolExecutor(1) as caller:
        with pytest.raises(PhalanxError, match=r"up_proj\.weight has values that are not finite"):
            drill.update(1, spoil_the_last_rank)
        assert answer(server) == second and server.status()["epoch"] == 1

        (drill.gates / "reached").unlink()
        with drill.gate("stop"):
            update = caller.submit(drill.update, 1)
            server.wait_for((drill.gates / "reached").exists, "the staging")
            drill.delete_folder()
            server.wait_serving(kill(server, server.worker(-1)))
        # The first weights are back, with their id and their bits, beside the streams that have the second.
        assert update.result() == first[0] and answer(server) == first

        server.wait_serving(kill(server, psutil.Process(server.worker(0)).ppid()))
        assert answer(server) == first
        assert server.status()["shards"][0]["weights"] == ("files" if "--no-hold-weights" in flags else "held")
    server.wait_for(lambda: not server.status()["older_weights_ids"], "the second weights to be freed")
    assert answer(server) == first


@pytest.mark.large
def test_with_no_room_for_two_sets_open_streams_end_first(deployment, tiny, tmp_path):
    drill = Drill(deployment, tiny, tmp_path, "-tp", 2)
    server, first = drill.server, answer(drill.server)
    judge = undisturbed(server, CALLS)
    with drill.gate("full"), ThreadPoolExecutor(2) as caller:
        with drill.open_streams(judge):
            update = caller.submit(drill.update, 1.25)
            server.logged(lifecycle="update_waits")
            drill.delete_folder()
            waiting = caller.submit(answer, server)
        assert waiting.result()[0] == update.result() != first[0]
        with pytest.raises(PhalanxError, match="not finite"):
            drill.update(1, spoil_the_last_rank)
        assert drill.update(1) == first[0] and answer(server) == first


@pytest.mark.large
def test_a_group_of_another_size_loads_both_sets_from_their_pins(deployment, tiny, tmp_path):
    drill = Drill(deployment, tiny, tmp_path, "-tp", 2, "--min-shards", 1, "--shrink-after", 0)
    server = drill.server
    with drill.open_streams(undisturbed(server, CALLS)):
        drill.update(1.25)
        second = answer(server)
        drill.delete_folder()
        os.kill(server.worker(1), signal.SIGKILL)
        # The group shrinks in one epoch, and grows back in the next.
        server.logged(lifecycle="resume", epoch=3)
        assert answer(server) == second
