"""Servers on a GPU, and transformers as the judge of what they say.

PHALANX_TEST_REHEARSAL=1 runs the same tests on CPU shards with simulated device faults, to check the tests themselves.
"""

import os
import time

import torch

from phalanx.bench.faults.streams import Streams
from tests.models import save_tiny_llama
from tests.shard.models.cases import rope, save_case
from tests.shard.models.gemma4.variants import save_variant
from tests.shard.models.test_formats import rewrite
from tests.shard.models.test_nvfp4 import quantise

REHEARSAL = bool(os.environ.get("PHALANX_TEST_REHEARSAL"))

# Other tests share the card and the cores.
_FLAGS = (
    *("--device", "cpu" if REHEARSAL else "auto", "--gpu-memory-utilization", 0.1),
    *("--max-model-len", 1024, "--max-num-seqs", 16, "--heartbeat-timeout", 5, "--abort-timeout", 5),
)
_FP8_BLOCK = 128
_DENSE = {"hidden_size": 384, "intermediate_size": 512, "num_hidden_layers": 2, "initializer_range": 0.05}


class Model:
    def __init__(self, folder, case=None, **sizes):
        """A Llama, gemma4, sparse-nvfp4, fp8-experts, or else a case of tests/shard/models/cases.py."""
        self.folder = folder
        sizes |= {"vocab_size": 257, "eos_token_id": None}
        if case == "gemma4":
            self.reference = save_variant(folder, "experts", **sizes)
        elif case == "sparse-nvfp4":
            save_case(folder, "deepseek_v32", intermediate_size=208, **rope("yarn", 1024, factor=32.0), **sizes)
            self.reference, _ = quantise(folder, {"quant_algo": "NVFP4"}, "mlp.*proj|o_proj", "q_[ab]_proj")
        elif case == "fp8-experts":
            save_case(folder, "qwen3_moe", **sizes)
            settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [_FP8_BLOCK] * 2}
            self.reference = rewrite(folder, _to_fp8_blocks, **settings)
        elif case:
            self.reference, publish = save_case(folder, case, **sizes)
            publish(folder)
        else:
            self.reference = save_tiny_llama(folder, **_DENSE, **sizes)

    def serve(self, deployment, *flags, cache=("--kv-cache-memory-bytes", 1 << 28), strict=True):
        """Unless it is `strict`, a test goes on past a fallback, and calls `check_no_fallbacks` when it ends."""
        server = deployment.serve(self.folder, *_FLAGS, *cache, *flags)
        status = server.wait_serving(timeout_s=240)
        assert REHEARSAL or {shard["kernels"] for shard in status["shards"]} == {"cuda"}, server.complaints()
        assert REHEARSAL or server.log(event="Checked the kernels")
        if strict:
            check_no_fallbacks(server)
        return server

    def check(self, streams, tolerance=2e-3):
        """Each token has the log-probability that transformers gives it there, which a gap or a repeat would change."""
        assert streams
        for stream in streams:
            chosen, best = self._expected(stream)
            torch.testing.assert_close(torch.tensor(stream.logprobs), chosen, atol=tolerance, rtol=0)
            if stream.call[1]["temperature"] == 0:
                torch.testing.assert_close(chosen, best, atol=2 * tolerance, rtol=0)

    def errors(self, stream):
        """How far each token's log-probability is from transformers', or for a greedy token from the best one."""
        chosen, best = self._expected(stream)
        served = torch.tensor(stream.logprobs)
        return torch.maximum((served - chosen).abs(), (served - best).abs() * (stream.call[1]["temperature"] == 0))

    @torch.no_grad()
    def _expected(self, stream):
        prompt, sampling = stream.call
        assert (stream.error, len(stream.token_ids)) == (None, sampling["max_tokens"])
        logits = self.reference(torch.tensor([prompt + stream.token_ids])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(1)
        return expected[range(len(expected)), stream.token_ids], expected.max(1).values


def _to_fp8_blocks(tensors):
    """As DeepSeek and Qwen publish theirs."""
    packed, dense = dict(tensors), dict(tensors)
    for name in (name for name in tensors if name.endswith("_proj.weight")):
        blocks = tensors[name].unflatten(0, (-1, _FP8_BLOCK)).unflatten(2, (-1, _FP8_BLOCK))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        packed[name], packed[f"{name}_scale_inv"] = codes.view_as(tensors[name]), scales[:, 0, :, 0]
        dense[name] = (codes.float() * scales).view_as(tensors[name])
    assert any(".experts." in name and name.endswith("_scale_inv") for name in packed)
    return packed, dense


def calls(max_tokens, seed=0, lengths=(3, 16, 70, 33, 600)):
    """Greedy and sampled, with prompts from under a block to long enough for a split decode."""
    draw = torch.Generator().manual_seed(seed)
    return [
        (
            torch.randint(256, (length,), generator=draw).tolist(),
            {"temperature": n % 2, "seed": n, "max_tokens": max_tokens + n, "ignore_eos": True, "logprobs": 1},
        )
        for n, length in enumerate(lengths)
    ]


def run(server, calls, strict=True):
    with Streams(server, calls) as streams:
        seen = streams.finish()
    if strict:
        check_no_fallbacks(server)
    return seen


def check_no_fallbacks(server):
    """A safe path gives right answers too, so only this tells that the tuned one was tested.

    A graph is checked when it is first replayed, so a fallback can appear long after the start.
    """
    fallbacks = server.status()["fallbacks"]
    assert not fallbacks, f"Kernels were replaced: {fallbacks}\n{server.complaints()}"


def captures(server, **having):
    return server.log(event="Captured a CUDA graph", **having)


def survive(deployment, server, fault, rank, calls, strict=True):
    """Strikes a rank in a decode step. Returns every stream that ran meanwhile, and the cause and rank reported."""
    epoch = server.wait_serving()["epoch"]
    if REHEARSAL:
        fault = {"illegal-access": "device-error", "spin": "hang"}.get(fault, fault)
    with Streams(server, calls, repeat=True) as streams:
        streams.wait_for_tokens(5, timeout_s=60)
        deployment.struck_at(deployment.inject(fault, rank, at="decode"))
        server.wait_serving(epoch + 1, timeout_s=120)
        streams.wait_for_tokens(5, since=time.time(), timeout_s=60)
        seen = streams.finish()
    assert server.status()["epoch"] == epoch + 1, server.complaints()
    if strict:
        check_no_fallbacks(server)
    resumed = server.logged(lifecycle="resume", epoch=epoch + 1)
    assert resumed["streams"] > 0
    # Tokens are right without the mirror too. Only a second crash in a row may do without it.
    assert resumed["kept_tokens"] > resumed["recomputed_tokens"] or server.log(lifecycle="cache_lost", epoch=epoch + 1)
    assert all("straight after" in line["event"] for line in server.log(lifecycle="cache_lost"))
    (report,) = server.wait_for(lambda: [r for r in deployment.crash_reports() if r["epoch"] == epoch], "the report")
    return seen, (report["fault"]["cause"], report["fault"]["rank"])
