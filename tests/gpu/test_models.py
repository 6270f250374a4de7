"""A model of each kind, served with the default type and kernels, against transformers in float32.

Heads have their published sizes, so these models run the tiles that real ones do.
"""

import time

import pytest
import torch

from phalanx.bench.faults.streams import Streams
from tests.gpu.serving import REHEARSAL, Model, calls, captures, check_no_fallbacks, run
from tests.shard.models.cases import rope

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (REHEARSAL or torch.cuda.is_available()), reason="needs an NVIDIA GPU"),
]

_SMALL = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05, "num_attention_heads": 4}
_EXPERTS = {"moe_intermediate_size": 128, "num_experts": 8, "num_experts_per_tok": 4, "mlp_only_layers": []}
_DELTA_NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4}
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_YARN = rope("yarn", 1024, factor=32.0, mscale=1.0, mscale_all_dim=1.0)

CASES = {
    "dense": (None, {}, 0.05),
    "fp8-experts": ("fp8-experts", _SMALL | _EXPERTS | {"num_key_value_heads": 2, "head_dim": 128}, 0.11),
    "hybrid": ("qwen3_5", _SMALL | _DELTA_NET | {"num_key_value_heads": 2, "head_dim": 256}, 0.05),
    "latent": ("deepseek_v3", _SMALL | _LATENT | _YARN | {"num_key_value_heads": 4, "moe_intermediate_size": 128}, 0.1),
}
"""A case of `Model`, its sizes, and the limit of a stream's mean error.

transformers' own worst stream is off by 0.02 in bfloat16, and by 0.05 with activations rounded to FP8. Without one
layer's experts it is off by 0.19 or more, and without one mixer by 0.57 or more.
"""


@pytest.mark.parametrize("name", CASES)
def test_matches_transformers(deployment, tmp_path, tell, name):
    """A stream's mean error is judged, since rounding can give one token another expert."""
    case, sizes, limit = CASES[name]
    model = Model(tmp_path / "model", case, **sizes)
    server = model.serve(deployment, strict=False)
    tell(
        f"ready in {time.time() - server.started_at:.0f} s, with {server.status()['tuning']['seconds']:.0f} s of timing"
    )
    streams = run(server, calls(40), strict=False) + run(server, calls(40)[:1], strict=False)
    # Short prompts that arrive among decodes, often enough for their steps to be captured and replayed.
    with Streams(server, calls(100)[:2], repeat=True) as decoding:
        decoding.wait_for_tokens(timeout_s=60)
        for seed in range(1, 4):
            streams += run(server, calls(24, seed)[:4], strict=False)
        streams += decoding.finish()

    errors = [model.errors(stream) for stream in streams]
    worst = torch.stack([each.mean() for each in errors]).max()
    tell(
        f"log-probabilities of {sum(map(len, errors)):,} tokens are off by "
        f"{torch.cat(errors).mean():.4f} on average, and by {worst:.4f} in the worst stream, which may have {limit}"
    )
    assert worst < limit
    # A candidate that is passed over does no harm, but it is a bug.
    assert not server.status()["tuning"]["passed_over"]
    assert server.status()["epoch"] == 1, server.complaints()
    check_no_fallbacks(server)
    if not REHEARSAL:
        assert captures(server, kind="decode")
        server.wait_for(lambda: captures(server, kind="prefill"), "a prefill's graph", timeout_s=60)
        check_no_fallbacks(server)
