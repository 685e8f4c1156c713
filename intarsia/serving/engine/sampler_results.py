"""What one call of the sampler gave, on the host."""

import numpy as np
from jaxtyping import Shaped

from intarsia.serving.engine.request import Request
from intarsia.serving.engine.step import DRAW, Sample, Sampled
from intarsia.serving.outputs import Logprob

DISCARDED = -3  # in place of a token that no request is to get


class SamplerResult:
    def __init__(self, sample: Sample, owners: Shaped[np.ndarray, " entries"], sampled: Sampled) -> None:
        """Waits for the device."""
        self.entries = sample.entries
        self.owners: list[Request] = owners.tolist()  # shorter than the entries, which are padded
        self.tokens: list[int] = sampled.tokens().tolist()  # or a code below 0
        self._sampled = sampled

    def discard(self, entry: int) -> None:
        self.tokens[entry] = DISCARDED

    def record_logprobs(self) -> None:
        """Gives each request that wants them the logprobs of its entries."""
        wanted = np.flatnonzero(self.entries["wants_logprobs"]).tolist()
        if not wanted:
            return
        ranks, best_ids, values = self._sampled.logprobs()
        for entry in wanted:
            request = self.owners[entry]
            token = self.tokens[entry]
            if request.finish_reason is not None or token < 0:
                continue
            own, of_best, of_listed = np.split(values[entry], [1, 1 + best_ids.shape[1]])
            logprobs = {token: Logprob(float(own[0]), int(ranks[entry]))}
            params = request.params
            if self.entries["target"][entry] != DRAW:
                logprobs |= _ranked(best_ids[entry], of_best, params.prompt_logprobs)
                request.prompt_logprobs[int(self.entries["index"][entry])] = logprobs
                continue
            if params.logprob_token_ids is None:
                logprobs |= _ranked(best_ids[entry], of_best, params.logprobs)
            else:
                for listed, value in zip(params.logprob_token_ids, of_listed.tolist(), strict=False):
                    logprobs.setdefault(listed, Logprob(value))
            request.logprobs.append(logprobs)


def _ranked(ids: np.ndarray, values: np.ndarray, count: int | None) -> dict[int, Logprob]:
    """The first `count` of the likeliest tokens, or all for -1."""
    kept = slice(None if count == -1 else count)
    pairs = zip(ids[kept].tolist(), values[kept].tolist(), strict=True)
    return {token: Logprob(value, rank) for rank, (token, value) in enumerate(pairs, 1)}
