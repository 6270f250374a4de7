"""A user's script, with no __main__ guard. It prints one line, if all went well."""

import contextlib
import logging.handlers
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from phalanx import LLM, SamplingParams
from phalanx.errors import UnavailableError

torch.ones(256, 256, device="cuda" if torch.cuda.is_available() else "cpu").square().sum().item()
logging.getLogger("phalanx").addHandler(log := logging.handlers.BufferingHandler(1000))
settings = {"model": sys.argv[1], "tensor_parallel_size": 2, "device": "cpu"}
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


def tokens(llm, params=None, count=3, use_tqdm=False):
    return [result.outputs[0].token_ids for result in llm.generate(["Hi"] * count, params, use_tqdm=use_tqdm)]


def leftovers():
    return psutil.Process().children(recursive=True), threading.enumerate()[1:]


def kill_a_worker():
    next(p for p in psutil.Process().children(recursive=True) if "phalanx.shard.worker.worker" in p.cmdline()).kill()


class Saboteur:
    """A progress bar that kills a worker when the first prompt is done, and the others are not."""

    def __init__(self, total, desc):
        self.is_armed = desc == "Processed prompts"

    def update(self, count):
        if self.is_armed:
            self.is_armed = False
            kill_a_worker()

    def close(self):
        pass


with ThreadPoolExecutor(1) as pool:
    llm = pool.submit(LLM, **settings).result()
del pool
first = tokens(llm)
assert first[0] != first[1]

for _ in torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="fork"):
    pass
if not (pid := os.fork()):
    sys.exit()
assert os.waitpid(pid, 0)[1] == 0

threading.Timer(0.3, os.killpg, (0, signal.SIGINT)).start()
with contextlib.suppress(KeyboardInterrupt):
    tokens(llm, ENDLESS, 600)

params = [SamplingParams(seed=1, max_tokens=count, ignore_eos=True) for count in (1, 2000, 2000)]
expected = tokens(llm, params)
assert not log.buffer, log.buffer
assert tokens(llm, params, use_tqdm=Saboteur) == expected
assert "SIGKILL" in log.buffer[0].getMessage()
del llm
assert leftovers() == ([], []), leftovers()

with LLM(**settings, on_failure="exit") as llm:
    assert tokens(llm) == first
    for _ in range(2):
        try:
            tokens(llm, [params[0], ENDLESS, ENDLESS], use_tqdm=Saboteur)
        except UnavailableError as error:
            assert "SIGKILL" in str(error), error
        else:
            raise AssertionError("The loss of a shard went unnoticed.")
assert leftovers() == ([], []), leftovers()
print("done")
