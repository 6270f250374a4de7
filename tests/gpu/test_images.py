"""Image towers, and RoPE's axes beside CUDA graphs, on a real GPU against transformers."""

import functools

import pytest
import torch

from tests.gpu.serving import REHEARSAL
from tests.vision.expected import transformers_steps
from tests.vision.models import save_idefics, save_molmo, save_qwen, save_qwen3
from tests.vision.pictures import asking, noise
from tests.vision.test_families import AI2, TURNS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (REHEARSAL or torch.cuda.is_available()), reason="needs an NVIDIA GPU"),
]


def serve(deployment, folder, dtype):
    device = "cpu" if REHEARSAL else "cuda"
    server = deployment.serve(folder, "--device", device, "--dtype", dtype, "--gpu-memory-utilization", 0.1)
    server.wait_serving()
    return server


@pytest.mark.parametrize(
    ("save", "dtype", "tolerance"),
    [
        (save_qwen, "float32", 2e-2),
        (save_idefics, "auto", 0.3),
        (save_qwen3, "float32", 2e-2),
        (functools.partial(save_qwen3, family="qwen3_5"), "float32", 2e-2),
    ],
    ids=["qwen2_5_vl", "idefics", "qwen3_vl", "qwen3_5"],
)
def test_matches_transformers(deployment, tmp_path, save, dtype, tolerance):
    save(tmp_path)
    with serve(deployment, tmp_path, dtype).client() as client:
        for parts in TURNS:
            _, token_ids, logprobs = transformers_steps(tmp_path, parts, 6)
            reply = client.generate(asking(*parts), max_tokens=6, temperature=0, logprobs=0, ignore_eos=True)
            for ours, expected, scored, theirs in zip(
                reply.token_ids, token_ids, reply.logprobs, logprobs, strict=True
            ):
                assert scored.logprob == pytest.approx(float(theirs[ours]), abs=tolerance)
                # After a near tie, the two go on with other texts.
                if ours != expected:
                    break


def test_molmo_matches_ai2s_code(deployment, tmp_path):
    save_molmo(tmp_path)
    with serve(deployment, tmp_path, "float32").client() as client:
        for case in AI2.values():
            reply = client.generate(asking("What is this?", noise(*case["size"])), max_tokens=1, logprobs=5)
            assert reply.logprobs[0].top_logprobs == pytest.approx(list(case["top_logprobs"][0].values()), abs=2e-2)
