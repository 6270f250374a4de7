"""LoRA adapters on a real GPU, against PEFT and through a device fault."""

import pytest
import torch

from tests.gpu.serving import REHEARSAL, Model, calls, captures, run, survive
from tests.shard.models.adapters.written import save_adapter

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (REHEARSAL or torch.cuda.is_available()), reason="needs an NVIDIA GPU"),
]
SETTINGS = {"usual": {}, "all": {"target_modules": "all-linear", "r": 16}}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("float16", 0.05)])
def test_tokens_match_peft_and_depend_on_no_batch_or_recovery(deployment, tmp_path, dtype, tolerance):
    model = Model(tmp_path / "model")
    references = {name: save_adapter(model.reference, tmp_path / name, **each) for name, each in SETTINGS.items()}
    flags = "--served-model-name", "base", "--enable-lora", "--lora-modules", *(f"{n}={tmp_path / n}" for n in SETTINGS)
    server = model.serve(deployment, "--dtype", dtype, "--deterministic", "--standby", 0, *flags)
    expected, asked = {}, []
    for name, reference in (references | {"base": model.reference}).items():
        model.reference = reference
        asked += (own := [(prompt, each | {"model": name}) for prompt, each in calls(120, lengths=(530, 600))])
        model.check(alone := [stream for call in own for stream in run(server, [call])], tolerance)
        expected |= {repr(stream.call): stream.content for stream in alone}
    assert REHEARSAL or captures(server, kind="decode")
    streams, blame = survive(deployment, server, "illegal-access", 0, asked)
    assert blame == ("device_error", 0)
    for stream in streams:
        assert stream.content == expected[repr(stream.call)]
