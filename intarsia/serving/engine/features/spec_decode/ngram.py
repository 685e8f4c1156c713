"""Proposes that what followed a request's last few tokens earlier will follow them again."""

import sys

import numpy as np

from intarsia.serving.config.speculative import SpeculativeConfig
from intarsia.serving.engine.request.constraints import LogitConstraints
from intarsia.serving.engine.request.prompt import Prompt
from intarsia.serving.types.sampling_params import SamplingParams

_NO_ID = chr(sys.maxunicode)


class NgramProposer:
    def __init__(self, config: SpeculativeConfig, prompt: Prompt) -> None:
        self._config = config
        self._prompt_length = len(prompt)
        # Each id is one character, since searching a string is fast.
        self._history = "".join(map(chr, np.where(prompt.has_id, prompt.ids, ord(_NO_ID)).tolist()))

    def propose(self, output_ids: list[int], max_tokens: int) -> list[int]:
        """Returns what followed the longest match, or of those the earliest. It ends before a row that has no id."""
        self._history += "".join(map(chr, output_ids[len(self._history) - self._prompt_length :]))
        max_tokens = min(max_tokens, self._config.num_speculative_tokens)
        for length in range(self._config.prompt_lookup_max, self._config.prompt_lookup_min - 1, -1):
            match = self._history.find(self._history[-length:], 0, -1)
            if match >= 0:
                following = self._history[match + length : match + length + max_tokens]
                return list(map(ord, following.partition(_NO_ID)[0]))
        return []


def make_proposer(
    config: SpeculativeConfig | None, prompt: Prompt, params: SamplingParams, constraints: LogitConstraints
) -> NgramProposer | None:
    """Returns the request's proposer, or None if it cannot speculate.

    Penalties and masks depend on the tokens before, as hooks on the logits may. Hidden states and hooks' records are
    collected before drafts are checked.
    """
    if config is None or constraints.has_penalties or constraints.has_mask or params.return_hidden_states:
        return None
    if prompt.hooks and (prompt.hooks.recording or prompt.hooks.on_logits):
        return None
    return NgramProposer(config, prompt)
