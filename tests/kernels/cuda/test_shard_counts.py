"""With `deterministic` and all-gathers, the CUDA back end gives the same bits at any shard count.

The ranks are threads on one device. Only one runs at a time, because Triton's interpreter has global state.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from phalanx.shard.collectives.distributed import DistributedGroup
from tests.kernels.cuda.test_llama import VOCABULARY, add_states
from tests.packing import save_packed
from tests.shard.stand_ins import greedy_step, new_runner, packed

pytestmark = pytest.mark.gpu


class TurnTaking(DistributedGroup):
    capturable = False

    def __init__(self, rank, given, meeting, turn):
        super().__init__(rank, [""] * len(given))
        self._given, self._meeting, self._turn = given, meeting, turn

    def broadcast(self, x):
        return self._all_gather(x)[0]

    def _all_gather(self, x):
        self._given[self.rank] = x.to("cpu", copy=True)
        self._turn.release()
        try:
            self._meeting.wait()
            parts = [part.clone() for part in self._given]
            self._meeting.wait()
        finally:
            self._turn.acquire()
        return [part.to(x.device) for part in parts]


def responses(folder, new_ops, size, **limits):
    given, meeting, turn = [None] * size, threading.Barrier(size, timeout=300), threading.Lock()
    steps = [greedy_step([[3, 9, 27, 81, 7]], [5], [[0]], logprobs=packed(20))]
    steps.append(greedy_step([[-1]], [6], [[0]], logprobs=packed(20)))

    def run(rank):
        with turn:
            try:
                options = {"rank": rank, "size": size, "vocab_size": VOCABULARY, "enforce_eager": True, **limits}
                runner = new_runner(folder, new_ops(), gathers=True, **options)
                runner.join(TurnTaking(rank, given, meeting, turn), 2, num_states=int(bool(runner.state_bytes)))
                for step in steps:
                    add_states(runner, step)
                responses = [runner.launch(step).wait() for step in steps]
                for response in responses:
                    response.ClearField("compute_s")
                return responses
            except BaseException:
                meeting.abort()
                raise

    with ThreadPoolExecutor(size) as threads:
        first, *_ = threads.map(run, range(size))
    return first


@pytest.mark.parametrize(
    ("dtype", "scheme", "sizes"),
    [(torch.float32, "", (2, 3, 5)), (torch.float16, "int8", (3,)), (torch.float16, "awq", (4,))],
    ids=["float32", "int8", "awq"],
)
def test_log_probabilities_are_equal(make_ops, tmp_path, dtype, scheme, sizes):
    from transformers import Qwen2Config, Qwen2ForCausalLM

    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen2Config(vocab_size=VOCABULARY, num_hidden_layers=1, initializer_range=0.2, **shape)
    Qwen2ForCausalLM(config).half().save_pretrained(folder := tmp_path / "dense")
    if scheme == "awq":
        save_packed(folder, folder := tmp_path / "awq", "awq", 32)

    def run(size):
        return responses(folder, lambda: make_ops(dtype, deterministic=True), size, quantization=scheme)

    expected = run(1)
    assert len({*expected[1].logprobs[0].top_logprobs}) > 10
    for size in sizes:
        assert run(size) == expected, size
