"""A harmless request of the scheduler's own. A group that cannot run it has a fault that no user's request explains.

A join's trial steps do not show that: they are a rank's own, and use neither the scheduler's blocks nor the mirror.
"""

from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.request import Limits, Pool, Request, new_pool_requests, new_request
from phalanx.scheduler.sampling import Sampling

PROBE_ID = "phalanx-probe"

_PROMPT_TOKENS = BLOCK_SIZE + 4
_FEWEST_TOKENS, _MOST_TOKENS = 8, 64
_FIRST_SEED = 1 << 53
_STRIDE = 37


def probe_steps(steps_before: int) -> int:
    """More than the `steps_before` of the group that failed, so that probing meets a fault that comes with time."""
    return min(max(steps_before + 1, _FEWEST_TOKENS), _MOST_TOKENS)


def new_probe(epoch: int, steps_before: int, context_len: int, vocab_size: int, pools: bool = False) -> Request:
    """A probe that generates lasts for `probe_steps`. One that pools may take one step, so the engine repeats it.

    Its prompt differs in each epoch, so a token that crashes the shards cannot make every probe fail. It copies nothing
    from a suspect, not even its length: one user's request could then end the server.
    """
    prompt = [epoch * _STRIDE % vocab_size] * min(_PROMPT_TOKENS, context_len // 2)
    limits = Limits(context_len, vocab_size, frozenset())
    if pools:
        return new_pool_requests(PROBE_ID, [(prompt, Pool())], limits)[0]
    sampling = Sampling(max_tokens=probe_steps(steps_before), seed=_FIRST_SEED + epoch, ignore_eos=True)
    return new_request(PROBE_ID, prompt, sampling, limits)
