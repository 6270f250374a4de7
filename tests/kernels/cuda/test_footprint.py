"""What torch's allocator really takes from a GPU, at the sizes of published models."""

import pytest
import torch

from tests.kernels.cases import make_layout, random_coded, random_tables
from tests.kernels.cuda.compare import copy_to

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU: the emulator has no allocator"),
]


def reserved():
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.parametrize(
    ("rows", "columns", "coding", "bits"), [(1536, 2048, "dense", 16), (2880, 2880, "float4", 4.25)], ids=str
)
def test_a_bank_of_experts_takes_its_size_on_disk(make_ops, request, rows, columns, coding, bits):
    """The shapes are those of Qwen3-30B-A3B and gpt-oss-120b."""
    ops, matrix, before = make_ops(torch.float16), random_coded(rows, columns, coding), reserved()
    experts = ops.pack_experts([(matrix, None)] * 128, 128)
    ratio = (reserved() - before) / (len(experts.weights) * rows * columns * bits / 8)
    request.node.user_properties.append(("note", f"{coding} experts take {ratio:.3f} of their size"))
    assert 0.97 < ratio < 1.03


def test_the_safe_path_of_attention_takes_little_for_a_long_prefill(make_ops, request):
    ops, context = make_ops(torch.float16, avoided=["attention:prefill"]), 32768
    tables, num_blocks = random_tables([context])
    cache, layout = ops.new_cache(num_blocks, 8, 128), make_layout([(context - 8192, context)], tables)
    cache.keys.normal_(), cache.values.normal_()
    arguments = torch.randn(8192, 48 * 128, device=ops.device).half(), cache, copy_to(ops.device, layout), 0.1
    before = reserved()
    torch.cuda.reset_peak_memory_stats()
    safe = ops.attention(*arguments)
    peak = torch.cuda.max_memory_reserved() - before
    request.node.user_properties.append(("note", f"the safe path took {peak >> 20} MiB"))
    assert peak < 512 << 20
    torch.testing.assert_close(safe, make_ops(torch.float16).attention(*arguments), atol=2e-3, rtol=0)
