"""Collects the hidden states that a head is to score, together with the head's weights of that moment."""

import numpy as np
from jaxtyping import Float

from intarsia.model.blocks.score_head import HeadWeights
from intarsia.serving.engine.request.hidden_states import HiddenStateCollector
from intarsia.serving.pooling.served_head import ServedHead
from intarsia.serving.types.sampling_params import SamplingParams


class HeadInputs(HiddenStateCollector):
    """An update may come before a request runs, or before its output is read. The head must match the model anyway."""

    def __init__(self, params: SamplingParams, positions: range, head: ServedHead, of_adapter: HeadWeights) -> None:
        """Collects as if the prompt had only these positions."""
        super().__init__(params, positions.stop, positions.start)
        self._end = positions.stop
        self._head = head
        self._of_adapter = of_adapter
        self._of_model = head.weights

    @property
    def weights(self) -> HeadWeights:
        return {**self._of_model, **self._of_adapter}

    def record(self, start: int, states: Float[np.ndarray, "positions layers hidden"]) -> None:
        if self.next_position < self._end:
            super().record(start, states[: self._end - start])
            self._of_model = self._head.weights
        self.next_position = start + len(states)
