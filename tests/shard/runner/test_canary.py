"""A sound rank always gives one digest, any wrong op gives another, and no other step notices the canary."""

import functools
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from phalanx.kernels.cpu.fused import CpuFusion
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.experts import Routing
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives import new_group
from phalanx.shard.collectives.group import Group, GroupAbortedError
from phalanx.shard.device.staging import Staging
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.runner import canary
from phalanx.shard.runner.warmup import StandInGroup
from tests.models import save_tiny
from tests.shard.models.cases import save_case
from tests.shard.models.gemma4.variants import save_variant
from tests.shard.models.ranks import Ranks
from tests.shard.stand_ins import greedy_step, new_runner

CANARY = pb.StepRequest(runs_canary=True)
# For each op, the argument that it changes or stores. The others return their result.
IN_PLACE = dict.fromkeys(("scale", "norm_heads", "norm_across", "rope_store", "rotate", "sigmoid_gate"), 0)
IN_PLACE |= {"norm_groups": 0, "scale_choices": 0, "store_vectors": 0, "add": 1}
FUSED = {name: getattr(CpuFusion, name) for name in ("add_norm", "attention", "linear", "gate")}
RETURNING = """embed linear float_linear route route_biased expert_linear mix_experts add_norm add_layer_norm
head_squares attention head_linear latent_attention convolve gated_convolve delta_rule selective_scan squared_relu
silu_gate gelu_gate clamped_gate gelu join_columns take_rows"""


def save(folder, case):
    """Returns the fields that the model's slice needs."""
    if case == "gemma4":
        save_variant(folder, "small")
    elif case == "foreign":
        save_tiny(folder, "olmoe", num_hidden_layers=2, pad_token_id=None, num_experts=5, num_experts_per_tok=2)
    else:
        save_case(folder, case)
    return {"model_impl": "auto"}


def joined(folder, ops, rank=0, size=1, **fields):
    runner = new_runner(folder, ops, rank=rank, size=size, **fields)
    runner.join(StandInGroup(rank, size, deterministic=False), 4)
    return runner


def digest(runner):
    return runner.launch(CANARY).wait().canary_digest


class Saboteur:
    """Counts the calls of ops, and changes the result of one by a few percent."""

    def __init__(self, ops):
        self.calls, self.target = [], None
        for name in (*IN_PLACE, *RETURNING.split()):
            setattr(ops, name, functools.partial(self._call, name, getattr(ops, name)))

    def reach_fused_ops(self, monkeypatch):
        for name, op in FUSED.items():
            monkeypatch.setattr(CpuFusion, name, lambda *args, name=name, op=op: self._call(f"fused {name}", op, *args))

    def _call(self, name, op, *arguments):
        is_target = len(self.calls) == self.target
        self.calls.append(name)
        if is_target and name in IN_PLACE:
            self._spoil(arguments[IN_PLACE[name]])
        result = op(*arguments)
        if is_target and name not in IN_PLACE and not self._spoil(arguments[-1] if result is None else result):
            self.calls[self.target] = "zeros"
        return result

    @staticmethod
    def _spoil(result):
        values = result.weights if isinstance(result, Routing) else result
        return values.mul_(torch.linspace(1.02, 1.1, values.shape[-1])).any()


SLOW, LARGE = pytest.mark.slow, pytest.mark.large


@pytest.mark.parametrize(
    ("case", "gathers"),
    [
        ("gemma2", True),
        pytest.param("olmo2", False, marks=SLOW),
        pytest.param("nemotron_h", False, marks=SLOW),
        pytest.param("deepseek_v3", True, marks=SLOW),
        pytest.param("gemma4", True, marks=SLOW),
        pytest.param("foreign", True, marks=SLOW),
        *(pytest.param(case, True, marks=LARGE) for case in ("qwen3_next", "lfm2", "gpt_oss", "gpt2", "minimax_m2")),
    ],
)
def test_a_fault_in_any_op_of_any_rank_changes_the_digest(tmp_path, monkeypatch, case, gathers):
    fields = save(tmp_path, case)
    if case == "gemma4":
        # It computes an input for every layer, and nothing reads those of the layers that the decode leaves out.
        monkeypatch.setattr(Decoder, "abridged", lambda decoder: decoder)
    for rank in range(2):
        saboteur = Saboteur(ops := CpuOps(torch.float32, 1))
        saboteur.reach_fused_ops(monkeypatch)
        runner = joined(tmp_path, ops, rank, 2, gathers=gathers, **fields)
        saboteur.calls.clear()
        sound, count, unseen = digest(runner), len(saboteur.calls), []
        for saboteur.target in range(count):
            saboteur.calls.clear()
            # Gemma 4 pads queries with rows of zeros. The first op, which embeds the prompt, has no such excuse.
            if digest(runner) == sound and (saboteur.calls[saboteur.target] != "zeros" or not saboteur.target):
                unseen.append((saboteur.target, saboteur.calls[saboteur.target]))
        saboteur.target = None
        assert count > 20 and not unseen and digest(runner) == sound


@pytest.mark.parametrize("prompt_tokens", [3, 20])
@pytest.mark.parametrize(
    "case", ["gemma2", *(pytest.param(case, marks=SLOW) for case in ("qwen3_5", "deepseek_v32", "gemma4", "foreign"))]
)
def test_the_digest_is_the_same_in_any_worker_with_any_threads(tmp_path, monkeypatch, case, prompt_tokens):
    monkeypatch.setattr(canary, "_CPU_PROMPT_TOKENS", prompt_tokens)
    fields, digests, garbage = save(tmp_path, case), set(), itertools.cycle([0, 0xFF, 0x3C])

    def dirty(store):
        def build(*arguments):
            for tensor in (built := store(*arguments)).tensors:
                tensor.view(torch.uint8).fill_(next(garbage))
            return built

        return build

    # A GPU's new memory holds anything.
    monkeypatch.setattr(canary, "CacheStore", dirty(canary.CacheStore))
    monkeypatch.setattr(canary, "StateStore", dirty(canary.StateStore))
    for threads in (1, 3):
        ops = CpuOps(torch.bfloat16, threads, fp8_cache=case == "gemma2")
        runner = joined(tmp_path, ops, 1, 2, gathers=True, **fields)
        digests |= {digest(runner), digest(runner)}
    assert len(digests) == 1 and all(digests)


def test_one_wrong_bit_shows_even_after_a_layer_that_gives_nan(tiny):
    runner = joined(tiny, ops := avoiding("fusion"))
    linear, calls, digests = ops.linear, [], {digest(runner)}

    def wrong(x, weight):
        calls.append(result := linear(x, weight))
        if len(calls) == 1:
            result.fill_(torch.nan)
        # The matrix that ends each later sublayer, and the output matrix.
        if len(calls) == flipped:
            result.view(torch.int32)[-1, -1] ^= 1
        return result

    ops.linear = wrong
    for flipped in (0, 4, 6, 8, 10, 12, 13):  # noqa: B007
        calls.clear()
        digests.add(digest(runner))
    assert len(digests) == 8


@pytest.mark.parametrize("ops", [lambda: ReferenceOps(torch.device("cpu"), torch.float32), lambda: avoiding("linear")])
def test_there_is_no_digest_where_torch_sums_on_a_cpu(tiny, ops):
    assert not digest(joined(tiny, ops())) and digest(joined(tiny, avoiding("replay")))


def avoiding(path):
    return CpuOps(torch.float32, 1, avoided=[path])


def test_an_abort_ends_the_canary(tiny):
    runner = new_runner(tiny, CpuOps(torch.float32, 1))
    runner.join(group := Group(), 4)
    group.abort()
    with pytest.raises(GroupAbortedError):
        runner.launch(CANARY)


@pytest.mark.slow
def test_a_canary_before_every_step_changes_no_token_and_enters_no_collective(tmp_path):
    class WithCanaries(Ranks):
        def _run(self, step, runner, group):
            entered = group.entered
            digests[group.rank].add(super()._run(CANARY, runner, group).canary_digest)
            assert group.entered == entered
            return super()._run(step, runner, group)

    def generate(kind):
        with kind(tmp_path, 2) as ranks:
            done = ranks.generate([range(40), range(50, 55)], 8, fail_at=[5], presence_penalty=1.0)
        return [(sequence.output, logprobs) for sequence, logprobs in done]

    save_case(tmp_path, "qwen3_5")
    digests = set(), set()
    assert generate(WithCanaries) == generate(Ranks)
    assert [len(each) for each in digests] == [1, 1] and digests[0] != digests[1]


def test_off_the_cpu_the_canary_reads_nothing_from_the_device_and_decodes_through_every_layer(tiny, monkeypatch):
    class ShapesOnly(ReferenceOps):
        """On torch's meta device, where any read of a value raises."""

        def rope_store(self, qkv, cos_sin, cache, layout):
            pass

        def attention(self, qkv, cache, layout, scale, *options):
            rows.append(len(qkv))
            return qkv[:, : -2 * cache.kv_heads * cache.head_size]

        def sample(self, logits, sampling):
            return logits.argmax(-1).int()

    monkeypatch.setattr(Staging, "download", lambda self, tensor: torch.zeros_like(tensor, device="cpu"))
    rows = []
    runner = joined(tiny, ShapesOnly(torch.device("meta"), torch.float16))
    assert digest(runner) and rows[-6:] == [20, 20, 20, 1, 1, 1]
    assert not runner.launch(greedy_step([[1]], [1], [[0]])).wait().compute_s


def test_a_gpu_times_the_canary_itself(monkeypatch):
    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at_ms = next(device_clock)

        def elapsed_time(self, end):
            return end.at_ms - self.at_ms

    device_clock = iter([100, 350])
    monkeypatch.setattr(torch.cuda, "Event", Event)
    stopwatch = canary._Stopwatch(torch.device("cuda"))
    stopwatch.mark()
    stopwatch.mark()
    assert stopwatch.seconds() == 0.25


def test_a_cpu_joins_with_one_layer_of_each_kind(tiny):
    saboteur = Saboteur(ops := avoiding("fusion"))
    assert len(joined(tiny, ops).decoder.model.layers) == 3 and saboteur.calls.count("attention") == 1


@pytest.mark.parametrize("transport", [pb.TRANSPORT_SHARED_BUFFER, pytest.param(pb.TRANSPORT_GLOO, marks=SLOW)])
def test_compute_time_leaves_out_the_wait_for_a_late_rank(tiny, transport):
    late_s, step = 0.1, greedy_step([[1, 2]], [2], [[0]])
    runners = [new_runner(tiny, CpuOps(torch.float32, 1), rank=rank, size=2) for rank in range(2)]
    groups = [new_group(transport, each.ops, each.slice.rank, ["127.0.0.1:1"] * 2) for each in runners]
    rendezvous = groups[0].open()

    def run(runner, group):
        group.join(rendezvous)
        runner.join(group, 4)
        if group.rank:
            while groups[0].entered == group.entered:
                time.sleep(0.001)
            time.sleep(late_s)
        started, waited_s = time.monotonic(), group.waited_s
        compute_s = runner.launch(step).wait().compute_s
        return compute_s, group.waited_s - waited_s, time.monotonic() - started

    with ThreadPoolExecutor(2) as threads:
        try:
            (compute_s, waited_s, whole_s), _ = threads.map(run, runners, groups)
        finally:
            for group in groups:
                group.abort()
    for group in groups:
        group.close()
    # However the threads are scheduled, the two parts cannot add up to more than the whole.
    assert 0 < compute_s <= whole_s - waited_s + 1e-6 and waited_s > 0
