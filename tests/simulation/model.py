"""A model whose every token depends on all that it reads through the block tables, and requests to feed it."""

import itertools
import struct
from array import array

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.guesser import Guess
from phalanx.scheduler.request import Limits, new_request
from phalanx.scheduler.sampling import JSON_OBJECT, Sampling
from phalanx.shard.runner.block_tables import Tables
from phalanx.shard.runner.inputs import rows_from_end
from tests.simulation.memory import GARBAGE

VOCAB_SIZE = 1000
EOS_TOKEN_IDS = frozenset(range(0, VOCAB_SIZE, 40))


WINDOWS = ((0,), (0,), (0, 20, 20), (5,), (0, 33))
"""The cache groups of some models, by their windows."""


def _sample(context, seed, history):
    return hash((context[-1], seed, *history)) % VOCAB_SIZE


def mask_after(tokens):
    """What a grammar allows. It differs at every position, and changes the token."""
    return hash(tuple(tokens)).to_bytes(8, signed=True)


def _masked(token, mask):
    return (token + int.from_bytes(mask)) % VOCAB_SIZE


def entries_of(tokens):
    """What the model has before the first token, and after each."""
    return list(itertools.accumulate(tokens, lambda entry, token: hash((entry, token)), initial=0))


def scores_alone(request):
    entries = entries_of(request.prompt)
    return [] if request.sampling.prompt_logprobs is None else [entry % VOCAB_SIZE for entry in entries[2:]]


def alone(request):
    """The tokens that a request must get, worked out with no blocks, batches or steps."""
    tokens, context = list(request.prompt), [0]
    while True:
        for token in tokens[len(context) - 1 :]:
            context.append(hash((context[-1], token)))
        of_prompt = sorted(set(request.prompt)) if request.sampling.repetition_penalty != 1 else []
        history = of_prompt + tokens[len(request.prompt) :] if request.sampling.has_penalties else ()
        token = _sample(context[1:], request.seed, history)
        tokens.append(_masked(token, mask_after(tokens)) if request.sampling.constraint else token)
        if tokens[-1] in request.shared.end_token_ids or len(tokens) == request.max_len:
            return tokens[len(request.prompt) :]


def make_request(name, prompt=(1, 2, 3), max_model_len=4096, tenant="", weights_id="", **sampling):
    sampling = Sampling(**{"max_tokens": 8, "seed": 0, "ignore_eos": True} | sampling)
    return new_request(
        str(name), list(prompt), sampling, Limits(max_model_len, VOCAB_SIZE, EOS_TOKEN_IDS), None, tenant, weights_id
    )


def random_request(rng, name, max_model_len, max_tokens, grammars=False, tenant="", weights_id=""):
    """Prompts are made of few distinct blocks, so they share prefixes, and equal blocks follow different ones."""
    prompt = [token for _ in range(rng.randrange(4)) for token in [rng.choice((1, 1, 1, 2))] * BLOCK_SIZE]
    prompt += rng.choices((1, 2, 3), k=rng.choice((0, 1, rng.randrange(BLOCK_SIZE))))
    return make_request(
        name,
        prompt[: max_model_len - 1] or [1],
        max_model_len,
        tenant,
        weights_id,
        max_tokens=rng.randint(1, max_tokens),
        seed=rng.randrange(3),
        ignore_eos=rng.random() < 0.5,
        **rng.choice(({}, {}, {}, {"presence_penalty": 1}, {"repetition_penalty": 2})),
        logprobs=rng.choice((None, None, 0)),
        prompt_logprobs=rng.choice((None, None, None, 0)),
        constraint=rng.choice((None, JSON_OBJECT)) if grammars else None,
    )


class Oracle:
    """A guesser that knows the right tokens, and spoils some."""

    foreseen = 0

    def __init__(self, rng, tokens, sequence, vocab_size=VOCAB_SIZE):
        self._rng, self._tokens, self._sequence, self._vocab_size = rng, tokens, sequence, vocab_size

    def guess(self, most):
        rng, start = self._rng, len(self._sequence.output)
        count = rng.randint(0, max(most, 0)) if rng.random() < 0.8 else 0
        right = [*self._tokens[start : start + count], *[1] * count][:count]
        return Guess(array("i", [t if rng.random() < 0.85 else rng.randrange(self._vocab_size) for t in right]), count)


def set_masks(sequence, count=64):
    """As a grammar does, for up to `count` guesses."""
    tokens, guesses = tokens_of(sequence).tolist(), list(sequence.guesses)[:count]
    sequence.mask = mask_after(tokens)
    sequence.guess_masks = [(token, mask_after(tokens + guesses[: i + 1])) for i, token in enumerate(guesses)]


def tokens_of(sequence):
    return sequence.request.prompt + sequence.output


def chunks(step, kept, groups=1):
    """Each sequence's start, stop and block table, in which the groups' entries alternate. A run is one chunk."""
    tables, offset, later = array("i", kept.expand(step)), 0, max(step.run.steps - 1, 0)
    for new, stop in zip(array("i", step.query_lens), array("i", step.context_lens), strict=True):
        blocks = -(-(stop + later) // BLOCK_SIZE) * groups
        yield stop - new, stop + later, tables[offset : offset + blocks]
        offset += blocks
    assert offset == len(tables)


def slots_of(table, start, stop):
    return [table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in range(start, stop)]


class PagedModel:
    """One rank, which knows only what the StepRequests of one epoch tell it.

    A slot holds its token, an entry that depends on every token up to it, and all else that real keys depend on.
    """

    def __init__(self, cache, kind=0, windows=(0,), states=None):
        self.samples = []
        self.written = []
        """The last step's slots."""
        self.used = []
        """For each sequence of that step and each cache group, the slots that it read, and how many of them are old."""
        self.contexts = []
        """The tokens that each sequence of that step found in the cache, with None before every window."""
        self._cache, self.kind, self._windows = cache, kind, windows
        self._states = states
        self._histories = []
        self._tables = Tables(len(windows))

    def spoil(self, step):
        """As a step does whose collectives were cut short."""
        groups = len(self._windows)
        self.written = [
            slot
            for start, stop, table in chunks(step, self._tables, groups)
            for group in range(groups)
            for slot in slots_of(table[group::groups], start, stop)
        ]
        self._cache.update(dict.fromkeys(self.written, GARBAGE))
        if self._states is not None:
            self._states.spoil(step)

    def _attend(self, new_tokens, start, table, window, kind):
        """Writes a chunk in one cache group, and returns what each position of its window holds."""
        first = max(start - window + 1, 0) if window else 0
        slots, context, entry = slots_of(table, first, start + len(new_tokens)), [], None if first else 0
        for position, slot in enumerate(slots, first):
            if position >= start:
                self._cache[slot] = (token := new_tokens[position - start]), hash((entry, token)), (position, kind)
            held = self._cache.get(slot)
            is_sound = held and held[2] == (position, kind) and (entry is None or held[1] == hash((entry, held[0])))
            assert is_sound, "a step read a slot that is stale or garbage"
            context.append(held[:2])
            entry = held[1]
        self.written += slots[start - first :]
        self.used.append((slots, start - first))
        return context

    def step(self, step, masks=None):
        tokens, groups, rows = iter(self._resolve(step.token_ids)), len(self._windows), []
        self.written, self.used, self.contexts, entries, advances = [], [], [], [], []
        for index, (start, stop, table) in enumerate(list(chunks(step, self._tables, groups))):
            kind, new = (
                (self.kind, step.rope_lens[4 * index : 4 * index + 4]),
                list(itertools.islice(tokens, stop - start)),
            )
            found = [self._attend(new, start, table[g::groups], w, (g, kind)) for g, w in enumerate(self._windows)]
            context = max(found, key=len)
            assert all(own == context[-len(own) :] for own in found), "a step read a slot that is stale or garbage"
            self.contexts.append([None] * (stop - len(context)) + [token for token, _ in context])
            entries.append([entry for _, entry in context])
            rows += entries[-1][start - stop :]
            advances.append((start, [0, *entries[-1]][start - stop - 1 :], kind))
        if self._states is not None:
            self._states.advance(step, advances)
        histories = self._read_penalties(step.penalties)
        sampled = array("i", step.sampled)
        samples = enumerate(zip(sampled, rows_from_end(sampled), array("Q", step.seeds), strict=True))
        self.samples = [
            _sample(entries[index][: len(entries[index]) - after], seed, histories.get(sample, ()))
            for sample, (index, after, seed) in samples
        ]
        for index, sample in enumerate(array("i", masks.samples) if masks else ()):
            self.samples[sample] = _masked(self.samples[sample], masks.bits[8 * index : 8 * index + 8])
        scored = zip(array("i", step.scored_rows), array("i", step.scored_token_ids), strict=True)
        return response(step, self.samples, [hash((rows[row], token)) % VOCAB_SIZE for row, token in scored])

    def _read_penalties(self, penalties):
        histories, known, ids = {}, [], iter(array("i", penalties.token_ids))
        for sample, kept, length, _ in struct.iter_unpack("<4i", penalties.rows):
            own = [next(ids) for _ in range(length)]
            tokens = (self._histories[kept - 1] if kept > 0 else histories[sample - 1] if kept else []) + own
            histories[sample] = self._resolve(tokens)
            known.append([token for token in tokens if token >= 0])
        self._histories = known
        return histories

    def _resolve(self, packed):
        return [token if token >= 0 else self.samples[-1 - token] for token in array("i", packed)]


def response(step, token_ids, scores=()):
    """A log-probability is its token negated, which shows whose it is."""
    asked = zip(token_ids, array("i", step.logprobs), strict=True)
    logprobs = [pb.Logprobs(logprob=-token) for token, wanted in asked if wanted >= 0]
    scores = [pb.Logprobs(rank=score) for score in scores]
    return pb.StepResponse(epoch=step.epoch, step=step.step, token_ids=token_ids, logprobs=logprobs, scores=scores)


def garbage(step):
    """What a collective that was cut short leaves: well formed, and wrong."""
    result = response(step, [VOCAB_SIZE] * len(array("i", step.sampled)))
    return pb.StepResponse.FromString(result.SerializeToString() * (step.run.steps or 1))
