"""One position's logprobs as the engine keeps them. Making objects of them is left to whoever reads the output."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from intarsia.serving.outputs import Logprob


class TokenLogprobs(NamedTuple):
    token: int
    logprob: float
    rank: int | None
    # The others that were asked for: the likeliest in order, or else those of `logprob_token_ids`.
    other_ids: Int[np.ndarray, " others"]
    other_logprobs: Float[np.ndarray, " others"]
    are_likeliest: bool = True

    def as_dict(self) -> dict[int, Logprob]:
        """The token comes first."""
        logprobs = {self.token: Logprob(self.logprob, self.rank)}
        others = zip(self.other_ids.tolist(), self.other_logprobs.tolist(), strict=True)
        for rank, (token, logprob) in enumerate(others, 1):
            if self.are_likeliest:
                logprobs[token] = Logprob(logprob, rank)
            else:
                logprobs.setdefault(token, Logprob(logprob))
        return logprobs

    def of_other(self, token: int, count: int) -> "TokenLogprobs":
        """As if another of the likeliest had been chosen, and `count` of them asked for."""
        own = self.as_dict()[token]
        return TokenLogprobs(token, own.logprob, own.rank, self.other_ids[:count], self.other_logprobs[:count])
