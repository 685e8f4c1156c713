"""What a step gave, on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from intarsia.serving.engine.batch.step import DRAW, Computed, Sample, Sampled
from intarsia.serving.engine.request.logprobs import TokenLogprobs
from intarsia.serving.engine.request.request import Request


class SamplerResult:
    def __init__(self, sample: Sample, owners: Shaped[np.ndarray, " entries"], sampled: Sampled) -> None:
        """Waits for the device, and takes the tokens of one call of the sampler."""
        self.entries = sample.entries
        self.owners: list[Request] = owners.tolist()  # It is shorter than the entries, which are padded.
        self.tokens: list[int] = sampled.tokens().tolist()  # A code below 0 stands for a failure.
        self._sampled = sampled

    def records(self, feature: str) -> list[np.ndarray]:
        return self._sampled.records(feature)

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
            params = request.params
            is_drawn = self.entries["target"][entry] == DRAW
            own = token, float(values[entry, 0]), int(ranks[entry])
            if is_drawn and params.logprob_token_ids is not None:
                listed = np.array(params.logprob_token_ids, np.int32)
                of_listed = values[entry, 1 + best_ids.shape[1] :][: len(listed)]
                request.logprobs.append(TokenLogprobs(*own, listed, of_listed, are_likeliest=False).packed())
                continue
            count = params.logprobs if is_drawn else params.prompt_logprobs
            ids = best_ids[entry, : None if count == -1 else count]
            logprobs = TokenLogprobs(*own, ids, values[entry, 1 : 1 + len(ids)]).packed()
            if is_drawn:
                request.logprobs.append(logprobs)
            else:
                request.prompt_logprobs[int(self.entries["index"][entry])] = logprobs


class StepOutput(NamedTuple):
    computed: Computed | None  # This is None if the step ran no backbone.
    samples: list[SamplerResult]
