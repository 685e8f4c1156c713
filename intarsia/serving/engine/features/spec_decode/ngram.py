"""Proposes that what followed a request's last few tokens earlier will follow them again."""

import sys

import numpy as np

from intarsia.serving.config.speculative import SpeculativeConfig
from intarsia.serving.engine.features.spec_decode.proposer import Proposer
from intarsia.serving.engine.request.prompt import Prompt
from intarsia.serving.engine.request.request import Request

_NO_ID = chr(sys.maxunicode)


class NgramProposer(Proposer):
    """It searches on the host, so that a step with no match costs nothing."""

    drafts_on_host = True

    def __init__(self, config: SpeculativeConfig) -> None:
        self._config = config
        self._histories: dict[int, History] = {}

    def may_draft_next(self, slot: int, request: Request) -> bool:
        return self._history_of(slot, request).is_near_a_match(request.output_ids)

    def draft(self, slot: int, request: Request, count: int) -> list[int]:
        return self._history_of(slot, request).propose(request.output_ids, count)

    def detach(self, slot: int) -> None:
        self._histories.pop(slot, None)

    def _history_of(self, slot: int, request: Request) -> "History":
        if slot not in self._histories:
            self._histories[slot] = History(self._config, request.prompt)
        return self._histories[slot]


class History:
    def __init__(self, config: SpeculativeConfig, prompt: Prompt) -> None:
        self._config = config
        self._prompt_length = len(prompt)
        # Each id is one character, since searching a string is fast.
        self._history = "".join(map(chr, np.where(prompt.has_id, prompt.ids, ord(_NO_ID)).tolist()))

    def propose(self, output_ids: list[int], max_tokens: int) -> list[int]:
        """Returns what followed the longest match, or of those the earliest. It ends before a row that has no id."""
        self._catch_up(output_ids)
        max_tokens = min(max_tokens, self._config.num_speculative_tokens)
        for length in range(self._config.prompt_lookup_max, self._config.prompt_lookup_min - 1, -1):
            match = self._history.find(self._history[-length:], 0, -1)
            if match >= 0:
                following = self._history[match + length : match + length + max_tokens]
                return list(map(ord, following.partition(_NO_ID)[0]))
        return []

    def is_near_a_match(self, output_ids: list[int]) -> bool:
        """Returns whether one more token could complete the shortest match."""
        self._catch_up(output_ids)
        start = max(len(self._history) - (self._config.prompt_lookup_min - 1), 0)
        return self._history.find(self._history[start:], 0, -1) >= 0

    def _catch_up(self, output_ids: list[int]) -> None:
        self._history += "".join(map(chr, output_ids[len(self._history) - self._prompt_length :]))
