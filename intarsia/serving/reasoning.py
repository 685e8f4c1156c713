"""Models that think between `<think>` and `</think>` before they answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from intarsia.serving.tokenizer import Tokenizer

START, END = "<think>", "</think>"
State = Literal["undecided", "thinking", "answering"]
_TAIL = 4  # a template's tag may be followed by a few tokens of white space


@dataclass(frozen=True)
class Thinking:
    start_id: int
    end_id: int

    @classmethod
    def of(cls, tokenizer: Tokenizer | None) -> "Thinking":
        start, end = (tokenizer.backend.token_to_id(tag) if tokenizer else None for tag in (START, END))
        if start is None or end is None:
            raise ValueError(f"reasoning_parser needs a tokenizer with the tokens {START} and {END}.")
        return cls(start, end)

    def state_after(self, prompt_ids: Sequence[int] | np.ndarray) -> State:
        """A template may open the thinking for the model, or close it at once to switch it off."""
        tags = [token for token in prompt_ids[-_TAIL:] if token in (self.start_id, self.end_id)]
        return "undecided" if not tags else "thinking" if tags[-1] == self.start_id else "answering"


class ReasoningSplitter:
    """Splits text as it comes, and gives the same whole however it is cut."""

    def __init__(self, state: State) -> None:
        self._state, self._held, self._is_fresh = state, "", False

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """What is new of the reasoning, and of the answer."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state == "undecided":
            if START.startswith(text.lstrip()) and not is_last:
                self._held = text
                return "", ""
            self._state = "thinking" if text.lstrip().startswith(START) else "answering"
            text = text.lstrip().removeprefix(START) if self._state == "thinking" else text
        if self._state == "thinking":
            reasoning, end, text = text.partition(END)
            if end:
                self._state, self._is_fresh = "answering", True
            elif not is_last:
                reasoning, self._held = without_beginning_of(END, reasoning)
        if self._is_fresh:
            text = text.lstrip("\n")
            self._is_fresh = not text
        return reasoning, text


def without_beginning_of(tag: str, text: str) -> tuple[str, str]:
    """The text, and apart from it any end that could grow into the tag."""
    size = next((size for size in range(len(tag) - 1, 0, -1) if text.endswith(tag[:size])), 0)
    return text[: len(text) - size], text[len(text) - size :]
