"""A server gives its memory to a trainer, and takes it back."""

import os
import shutil
import signal
from pathlib import Path

import httpx
import pytest
from safetensors.torch import load_file, save

from phalanx.bench.faults.streams import Streams, undisturbed, varied_calls
from phalanx.bench.held_memory import HeldWatch
from phalanx.client import AdminClient
from phalanx.errors import UnavailableError
from phalanx.shard.service.worker_process import WORKER_MODULE_VARIABLE
from tests.commands import shard_address
from tests.failures.test_changed_files import answer
from tests.updates import gated_worker

KEY = "an-admin-key-for-tests"
CALLS = varied_calls(2, max_tokens=1000)


@pytest.mark.parametrize(
    "is_remote", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.large)]
)
def test_a_trainers_loop_frees_the_weights_and_loses_no_stream(deployment, tiny, tmp_path, is_remote):
    folder, slow = shutil.copytree(tiny, tmp_path / "checkpoint"), tmp_path / "slow"
    deployment.environment |= {
        WORKER_MODULE_VARIABLE: gated_worker.__name__,
        gated_worker.GATES_VARIABLE: str(tmp_path),
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "PHALANX_ADMIN_KEY": KEY,
    }
    if is_remote:
        server = deployment.scheduler(folder, list(map(shard_address, [deployment.shard(), deployment.shard()])))
    else:
        server = deployment.serve(folder, "-tp", 2)
    server.wait_serving()
    first, judge = answer(server), undisturbed(server, CALLS)
    http = httpx.Client(base_url=f"http://{server.address('http')}", trust_env=False, timeout=240)

    def train(factor):
        """Writes over the file that the server has pinned."""
        tensors = {name: factor * tensor for name, tensor in load_file(tiny / "model.safetensors").items()}
        (folder / "model.safetensors").write_bytes(save(tensors))

    with http, AdminClient(server.address("grpc"), admin_key=KEY) as admin, HeldWatch() as held:
        held.look(deployment.processes())
        assert held.alive()
        slow.touch()
        with Streams(server, CALLS) as streams:
            streams.wait_for_tokens(2)
            http.post("/sleep?mode=keep", headers={"authorization": f"Bearer {KEY}"}).raise_for_status()
            slow.unlink()
            server.wait_for(lambda: not held.alive(), "the held weights to be freed")
            assert admin.is_sleeping() and not any(stream.ended for stream in streams.all)
            assert (http.get("/live").status_code, http.get("/health").status_code) == (200, 503)
            refusal = http.post("/v1/completions", json={"prompt": "Hello"})
            assert refusal.status_code == 503 and "asleep" in refusal.text
            assert 'sleep_state="weights_offloaded"} 1' in http.get("/metrics").text
            os.kill(server.worker(1), signal.SIGKILL)
            server.logged(lifecycle="standby_lost")
            admin.wake_up()
            assert judge(streams.finish()) == {"requests": len(CALLS), "failed": 0, "changed": 0}
        assert answer(server) == first

        admin.sleep(level=2)
        train(1.25)
        with pytest.raises(UnavailableError, match="could not wake, and sleeps on"):
            admin.wake_up()
        second_id = admin.update_weights(folder)
        shutil.rmtree(folder)
        admin.wake_up(["weights"])
        assert admin.is_sleeping()
        admin.wake_up(["kv_cache"])
        second = answer(server)
        assert second[0] == second_id != first[0] and second[1:] != first[1:]
        assert not admin.is_sleeping() and not deployment.crash_reports()
