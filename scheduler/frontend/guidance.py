"""Puts together all that masks a call's tokens."""

from phalanx.scheduler.request import Limits
from phalanx.scheduler.sampling import Sampling
from phalanx.scheduler.text.grammars.gate import Gate, Gates
from phalanx.scheduler.text.grammars.guides import Grammars, Guide
from phalanx.scheduler.text.grammars.masks import Guiding
from phalanx.scheduler.text.grammars.sieve import Sieve, Sieves
from phalanx.scheduler.text.replies.reasoning import Prelude
from phalanx.scheduler.text.tokenizer import Tokenizer


class Guidance:
    def __init__(self, sampling: Sampling, prelude: Prelude | None, tokenizer: Tokenizer, limits: Limits) -> None:
        self._constraint = sampling.constraint
        self._gates = Gates(prelude, tokenizer, limits) if prelude else None
        self._sieves = Sieves(sampling, tokenizer, limits) if sampling.is_sifted else None

    def new_guide(self, grammars: Grammars) -> Guiding | None:
        """For one completion."""
        guide: Guiding | None = Guide(grammars, self._constraint) if self._constraint else None
        guide = Gate(self._gates, guide) if self._gates and guide else guide
        return Sieve(self._sieves, guide) if self._sieves else guide

    async def check(self, grammars: Grammars, resumed: list[int]) -> None:
        """Refuses a grammar that does not compile before any token is spent, and output that does not match it."""
        if not self._constraint:
            return
        trials = [(self.new_guide(grammars), resumed), (Guide(grammars, self._constraint) if self._gates else None, [])]
        for trial, token_ids in trials:
            if trial:
                try:
                    await trial.advance(token_ids)
                finally:
                    trial.close()
