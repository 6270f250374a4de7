"""A made-up drafter, which checks what it is told and knows the right tokens."""

import random
from array import array
from dataclasses import dataclass, field
from functools import lru_cache

from phalanx.protos import shard_pb2 as pb
from tests.simulation.model import VOCAB_SIZE, alone, tokens_of


@dataclass
class Talent:
    """What a cluster's drafter is like."""

    right: float = 0.75
    """The share of its guesses that are right."""
    lies: bool = False
    """If true, it is always sure, and now and then its answer is nonsense."""
    pass_s: float = 0.002
    token_s: float = 0.00005
    needs_tokens: int = 0
    """It is right half as often while its lane holds fewer tokens than this."""
    blocks: int = 0
    """What it takes of each rank's memory for the KV cache."""


@dataclass
class _Lane:
    sequence: object
    first: int
    end: int
    behind: int = 0


@dataclass
class Drafter:
    """Rank 0's, for one epoch."""

    talent: Talent
    wanted: pb.Drafter
    rng: random.Random
    seen: dict
    lanes: dict = field(default_factory=dict)

    def answer(self, step, batch, samples):
        drafts, entries, chunks = pb.Drafts(), step.drafting.entries, list(batch)
        assert len({each.lane for each in entries}) == len({each.sequence for each in entries}) == len(entries)
        budget, sampled = step.drafting.catch_up_tokens, array("i", step.sampled)
        for entry in entries:
            chunk = chunks[entry.sequence]
            guessed = batch.guesses.get(chunk.sequence, ())
            own = [token for index, token in zip(sampled, samples, strict=True) if index == entry.sequence]
            right = next((place for place, guess in enumerate(guessed) if guess != own[place]), len(guessed))
            lane = self._follow(entry, chunk, position := chunk.stop - len(guessed) + right + chunk.samples)
            caught_up = lane.behind if self.wanted.is_head else min(lane.behind, budget)
            lane.behind, budget = lane.behind - caught_up, budget - caught_up
            drafts.caught_up_tokens += caught_up
            run = drafts.runs.add(position=position, behind=lane.behind)
            self._guess(run, lane, 0 if lane.behind else entry.most_guesses, step.drafting.least_confidence)
        passes = max(len(run.token_ids) for run in drafts.runs) or (self.wanted.is_head and not drafts.caught_up_tokens)
        if drafts.caught_up_tokens:
            drafts.catch_up_s = self.talent.pass_s + self.talent.token_s * drafts.caught_up_tokens
        drafts.passes = passes + bool(drafts.caught_up_tokens)
        drafts.seconds = drafts.catch_up_s + passes * self.talent.pass_s
        if self.talent.lies and self.rng.random() < 0.05:
            del drafts.runs[0]
        return drafts

    def _follow(self, entry, chunk, position):
        sequence, earlier = chunk.sequence, array("i", entry.earlier_token_ids)
        since, text = chunk.start - len(earlier), tokens_of(sequence)
        assert entry.lane < self.wanted.lanes and len(earlier) <= self.wanted.lane_tokens
        assert chunk.samples or not entry.most_guesses
        assert earlier == text[since : chunk.start], "a lane was given the wrong text"
        if entry.is_new:
            first, kept = since, entry.kept_until
            if kept:
                assert self.wanted.is_head and kept < chunk.start
                earlier_lane = self.lanes[entry.lane]
                assert tokens_of(earlier_lane.sequence)[: kept + 1] == text[: kept + 1], "a lane kept another text"
                first = earlier_lane.first
            self.lanes[entry.lane] = _Lane(sequence, first, since)
            self.seen["new lanes"] += 1
        lane = self.lanes.get(entry.lane)
        assert lane and lane.sequence is sequence, "a lane still held another sequence's text"
        if self.wanted.is_head:
            assert not earlier and (chunk.samples or entry.next_token_id == text[chunk.stop])
            lane.behind = chunk.stop - chunk.start if chunk.stop <= len(sequence.request.prompt) else 0
        else:
            assert since <= lane.end, "a lane was left with a gap"
            lane.behind += max(chunk.start - lane.end, 0)
        lane.end = position
        return lane

    def _guess(self, run, lane, most, least_confidence):
        talent, rng, request, product = self.talent, self.rng, lane.sequence.request, 1
        chance = talent.right / (2 if lane.end - lane.first < talent.needs_tokens else 1)
        for token in _alone(lane.sequence)[run.position - len(request.prompt) :][:most]:
            is_right = rng.random() < chance
            run.token_ids.append(token if is_right else (token + 1) % VOCAB_SIZE)
            run.confidences.append(1 if talent.lies else rng.uniform(0.4, 1) if is_right else rng.uniform(0, 0.7))
            if (product := product * run.confidences[-1]) < least_confidence:
                break
        if talent.lies and rng.random() < 0.2:
            run.position += rng.choice((-1, 0, 0, 1))
            run.token_ids.insert(0, rng.choice((-1, VOCAB_SIZE, 1)))
            run.confidences.extend(rng.choices((float("nan"), float("inf"), -1), k=rng.randrange(3)))


@lru_cache(maxsize=32)
def _alone(sequence):
    return alone(sequence.request)
