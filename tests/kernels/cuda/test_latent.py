"""The ops of latent attention and its indexer against the reference, with NaN in every slot that no context holds."""

import pytest
import torch

from phalanx.kernels.latent import VectorCache
from phalanx.kernels.reference import ReferenceOps, to_cache
from phalanx.protos import BLOCK_SIZE
from tests.kernels.cases import make_layout, random_tables, rope_table
from tests.kernels.cuda.compare import assert_matches, copy_to, reference

pytestmark = pytest.mark.gpu
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU: too large to emulate")
EXACT = ReferenceOps(torch.device("cpu"), torch.float32)
# A whole prompt, a decode, a later chunk, a prompt of one token, and two tokens across a block's edge.
MIXED = [(0, 9), (70, 71), (55, 60), (0, 1), (15, 17)]


class Step:
    """With `padding`, empty sequences follow the real ones, and then rows of NaN that belong to none."""

    def __init__(self, ops, spans, width, draw=torch.randn, padding=0):
        self.ops, self.spans, self.padding = ops, spans, padding
        tables, num_blocks = random_tables([stop for _, stop in spans])
        # A masked read of a table gives block 0, so that one stays all NaN.
        self.tables = [[block + 1 for block in table] for table in tables]
        self.slots = make_layout([(0, stop) for _, stop in spans], self.tables).slots
        values = torch.full([(num_blocks + 1) * BLOCK_SIZE, width], torch.nan)
        values[self.slots] = draw(len(self.slots), width)
        scale = 1 if ops.cache_dtype == ops.dtype else 0.125
        self.cache = VectorCache(to_cache(values, ops.cache_dtype, scale), scale)
        self.layout = make_layout(spans, self.tables)
        self.tokens = len(self.layout.slots)

    def run(self, op, inputs, *rest):
        empty, device = 2 * bool(self.padding), self.ops.device
        layout = make_layout(self.spans + [(0, 0)] * empty, self.tables + [[]] * empty)
        inputs = [torch.cat([x, x.new_full([self.padding, x.shape[1]], torch.nan)]).to(device) for x in inputs]
        return op(*inputs, copy_to(device, self.cache), copy_to(device, layout, offset=1), *rest)

    def check_attention(self, heads, latent_size, count=0):
        ops, width = self.ops, self.cache.vectors.shape[1]
        queries, selected, ours = torch.randn(self.tokens, heads * width).to(ops.dtype), None, None
        if count:
            selected = EXACT.select_slots(queries, torch.randn(self.tokens, heads), self.cache, self.layout, count, 0)
            ours = torch.cat([selected, selected.new_full([self.padding, count], -1)]).to(ops.device)
        expected = EXACT.latent_attention(queries, self.cache, self.layout, latent_size, width**-0.5, selected)
        assert expected.isfinite().all()
        assert_matches(
            self.run(ops.latent_attention, [queries], latent_size, width**-0.5, ours)[: self.tokens], expected
        )

    def check_selection(self, heads, count):
        """Small integers make every sum exact, and many ties."""
        queries = small_integers(self.tokens, heads * self.cache.vectors.shape[1]).to(self.ops.dtype)
        weights, longest = small_integers(self.tokens, heads), max(stop for _, stop in self.spans)
        actual = self.run(self.ops.select_slots, [queries, weights], count, longest).cpu()
        expected = EXACT.select_slots(queries, weights, self.cache, self.layout, count, longest)
        assert torch.equal(actual[: self.tokens], expected)
        assert (actual[self.tokens :] == -1).all()


def small_integers(*shape):
    return torch.randint(-2, 3, shape).float()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("heads", "size", "turned"), [(3, 192, 64), (2, 10, 6), (2, 20, 16), (1, 512, 512)])
def test_rotate_changes_only_the_end_of_each_head(make_ops, dtype, heads, size, turned):
    ops, expected = make_ops(dtype), torch.randn(3, heads * size + 8).to(dtype)
    actual, rest = copy_to(ops.device, expected), (rope_table(9, turned), torch.tensor([8, 0, 3], dtype=torch.int32))
    ops.rotate(actual[:, 8:], size, *(part.to(ops.device) for part in rest))
    EXACT.rotate(expected[:, 8:], size, *rest)
    assert_matches(actual, expected)


@pytest.mark.parametrize(("heads", "rows", "columns", "copied"), [(2, 512, 128, 64), (1, 128, 512, 0), (3, 7, 5, 70)])
def test_head_linear(make_ops, heads, rows, columns, copied):
    ops, plain = make_ops(torch.float16), reference(torch.float16)
    x, matrices = torch.randn(67, heads * (columns + copied) + 8).half(), torch.randn(heads, columns, rows).mT / 16
    actual = ops.head_linear(copy_to(ops.device, x)[:, 8:], ops.pack_heads(matrices))
    assert_matches(actual, plain.head_linear(x[:, 8:].float(), plain.pack_heads(matrices)).half())
    last = x[66:, -(columns + copied) :].to(ops.device)
    assert torch.equal(ops.head_linear(last, ops.pack_heads(matrices[-1:])), actual[66:, -(rows + copied) :])


def test_scale_choices(make_ops):
    ops, routing, scales = make_ops(torch.float16), EXACT.route(torch.randn(90, 7), 3, "chosen"), torch.randn(7)
    ops.scale_choices(ours := copy_to(ops.device, routing), scales.to(ops.device))
    EXACT.scale_choices(routing, scales)
    assert torch.equal(ours.weights.cpu(), routing.weights)


@pytest.mark.parametrize("count", [0, 40], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("dtype", "heads", "latent_size", "rope_size", "fp8_cache", "deterministic"),
    [
        (torch.float16, 2, 512, 64, True, False),
        (torch.float16, 19, 24, 6, False, False),
        (torch.float32, 3, 10, 4, True, True),
    ],
    ids=str,
)
def test_attention_in_a_padded_step(make_ops, dtype, heads, latent_size, rope_size, fp8_cache, deterministic, count):
    ops = make_ops(dtype, deterministic, fp8_cache=fp8_cache)
    Step(ops, MIXED, latent_size + rope_size, padding=3).check_attention(heads, latent_size, count)


@pytest.mark.parametrize(
    ("spans", "count"),
    [
        ([(299, 300), (127, 128), (128, 129)], 0),
        ([(126, 131), (299, 300)], 0),
        ([(0, 45), (299, 300)], 0),
        ([(298, 300), (4, 5)], 200),
    ],
    ids=["decodes", "guesses", "a decode beside a long prefill", "sparse"],
)
def test_long_contexts_are_split_and_merged(make_ops, spans, count):
    """Two of the guesses see nothing of their second part."""
    Step(make_ops(torch.float16), spans, 24, padding=1).check_attention(5, 16, count)


@pytest.mark.parametrize("count", [0, 37], ids=["dense", "sparse"])
def test_deterministic_bits_depend_on_no_batch_chunk_or_head_count(make_ops, count):
    ops = make_ops(torch.float16, deterministic=True, fp8_cache=True)
    step, queries, weights = Step(ops, [(0, 3), (155, 162)], 24), torch.randn(10, 5, 24).half(), torch.randn(10, 5)
    cache = copy_to(ops.device, step.cache)

    def run(spans, tables, rows, heads):
        layout, own = make_layout(spans, tables, ops.device), queries[rows].to(ops.device)
        selected = None
        if count:
            selected = ops.select_slots(own.flatten(1), weights[rows].to(ops.device), cache, layout, count, 162)
        return ops.latent_attention(own[:, heads].flatten(1), cache, layout, 16, 0.3, selected).unflatten(1, (-1, 16))

    whole = run(step.spans, step.tables, slice(None), slice(None))
    assert torch.equal(run([(159, 160)], step.tables[1:], slice(7, 8), slice(3, 5)), whole[7:8, 3:5])
    assert torch.equal(run([(157, 162)], step.tables[1:], slice(5, 10), slice(1)), whole[5:, :1])


@pytest.mark.parametrize(
    ("dtype", "heads", "size", "count", "fp8_cache"),
    [(torch.float16, 64, 128, 16, True), (torch.float16, 1, 6, 1, False), (torch.float32, 3, 10, 57, False)],
    ids=str,
)
def test_selection_is_exact_when_tokens_take_turns(make_ops, monkeypatch, dtype, heads, size, count, fp8_cache):
    """One head makes most scores 0 or minus 0. The buffer has room for four tokens."""
    ops = make_ops(dtype, fp8_cache=fp8_cache)
    monkeypatch.setattr("phalanx.kernels.cuda.attention.indexer.SCRATCH_BYTES", 4 * 80 * 4)
    Step(ops, MIXED, size, small_integers, padding=3).check_selection(heads, count)


def test_selection_in_a_context_of_several_spans(make_ops):
    Step(make_ops(torch.float16), [(1099, 1101)], 8, small_integers).check_selection(2, 700)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("count", [1, 2, 20, 41, 60, 70, 79])
def test_selection_ranks_neighbouring_numbers_and_those_that_are_not_finite(make_ops, count):
    """A key's one number is its score, times the weight. The scores differ in each of the three digits of a key."""
    steps = torch.randint(3, (60, 3)) * torch.tensor([1, 1 << 11, 1 << 22])
    near = (steps.sum(1) + 0x3F800000).int().view(torch.float32)
    keys = torch.cat([near, torch.tensor([torch.nan, torch.inf, 0, -1]).repeat(5)])[torch.randperm(80), None]
    ops = make_ops(torch.float32)
    step = Step(ops, [(78, 80)], 1, lambda *_: keys)
    inputs = torch.ones(2, 1), torch.tensor([[1.0], [-1.0]])
    expected = EXACT.select_slots(*inputs, step.cache, step.layout, count, 80)
    assert torch.equal(step.run(ops.select_slots, inputs, count, 80).cpu(), expected)


def test_no_op_reads_a_tensor_on_the_host_and_buffers_are_bounded(make_ops, monkeypatch):
    """Tensors on the meta device have no contents. The step is 8,192 tokens of 128 heads, with contexts to 200,000."""
    import triton

    ops, launches = make_ops(torch.float16), []
    monkeypatch.setattr(ops._context, "launch", lambda name, _, __, *arguments: launches.append((name, arguments)))
    monkeypatch.setattr(
        triton.runtime.KernelInterface,
        "__getitem__",
        lambda kernel, _: lambda *arguments, **__: launches.append((kernel.__name__, arguments)),
    )
    layout = make_layout([(0, 16)] * 512, [[0]] * 512, "meta")
    with torch.device("meta"):
        latents, keys = (VectorCache(torch.empty(16, width).half()) for width in (576, 128))
        queries, index_queries, weights = (torch.empty(8192, width).half() for width in (128 * 576, 64 * 128, 64))
    selected = ops.select_slots(index_queries, weights, keys, layout, 2048, 200_000)
    for chosen in (selected, None):
        ops.latent_attention(queries, latents, layout, 512, 0.1, chosen)
    assert {name for name, _ in launches} == {"score_keys", "select_slots", "sparse", "dense", "merge"}
    buffers = [x for _, arguments in launches for x in arguments if getattr(x, "dtype", None) == torch.float32]
    assert max(x.nbytes for x in buffers) <= 256 << 20


@pytest.mark.parametrize("path", ["select_slots", "latent_attention", "rotate", "head_linear", "store_vectors"])
def test_safe_paths_that_read_lengths_turn_graphs_off(make_ops, path):
    assert make_ops(torch.float16, avoided=[path]).graph_safe == (path not in ("select_slots", "latent_attention"))


@needs_a_gpu
@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize("heads", [8, 128])
def test_the_sizes_of_published_models(make_ops, heads, fp8_cache):
    ops = make_ops(torch.bfloat16, fp8_cache=fp8_cache)
    for spans in [(2900, 3000), (19_999, 20_000)], [(9_996, 10_000)], [(4999, 5000), (2, 3)]:
        for count in (0, 2048):
            Step(ops, spans, 576, padding=5).check_attention(heads, 512, count)
    Step(ops, [(2000, 2400), (199_998, 200_000)], 128, small_integers, padding=5).check_selection(64, 2048)
