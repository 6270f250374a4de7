"""A real illegal access and a kill, with the pause that each gives the streams.

Stage 1 of the bundle runs this with the card to itself. The model is tiny, and a replacement must map it.
It is the dense model of test_models.py, whose kernels are by then compiled and chosen.
"""

import pytest

from tests.gpu.serving import REHEARSAL, calls, check_no_fallbacks, survive

pytestmark = pytest.mark.gpu


def test_an_illegal_access_and_a_kill_are_survived(model, deployment, tell):
    # As `phalanx serve` has by default. In a rehearsal a standby would only cost one more import of torch.
    standbys = 0 if REHEARSAL else 1
    server = model.serve(deployment, "--standby", standbys, strict=False)
    for fault, cause in ("illegal-access", "device_error"), ("kill", "exited"):
        epoch = server.wait_serving(standbys=standbys, timeout_s=60)["epoch"]
        worker = server.worker(0)
        streams, blame = survive(deployment, server, fault, 0, calls(200), strict=False)
        pause_s = max(stream.longest_pause_s(0) for stream in streams)
        phases = server.logged(lifecycle="resume", epoch=epoch + 1)["phases_s"]
        tell(f"{fault}: streams paused {pause_s:.2f} s ({', '.join(f'{k} {s:.2f}' for k, s in phases.items())})")
        assert blame == (cause, 0)
        assert server.worker(0) != worker
        (shard,) = (each for each in server.status()["shards"] if each["rank"] == 0)
        assert (shard["weights"], shard.get("unheld_reason")) == ("held", None)
        model.check(streams, tolerance=0.2)
    check_no_fallbacks(server)
