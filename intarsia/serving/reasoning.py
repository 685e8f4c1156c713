"""Support for models that think between `<think>` and `</think>` before they answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from intarsia.serving.tokenizer import Tokenizer

START = "<think>"
END = "</think>"
State = Literal["undecided", "thinking", "answering"]
# How many of a prompt's last ids are searched for a tag. A template may put white space after its tag.
_TAIL_IDS = 4


@dataclass(frozen=True)
class Thinking:
    """The token ids of the two tags."""

    start_id: int
    end_id: int

    @classmethod
    def of(cls, tokenizer: Tokenizer | None) -> "Thinking":
        if tokenizer is not None:
            start_id = tokenizer.backend.token_to_id(START)
            end_id = tokenizer.backend.token_to_id(END)
            if start_id is not None and end_id is not None:
                return cls(start_id, end_id)
        raise ValueError(f"reasoning_parser needs a tokenizer with the tokens {START} and {END}.")

    def state_after(self, prompt_ids: Sequence[int] | np.ndarray) -> State:
        """The state in which generation starts.

        A chat template may open the thinking for the model, or close it at once to switch thinking off.
        """
        for token in reversed(prompt_ids[-_TAIL_IDS:]):
            if token == self.start_id:
                return "thinking"
            if token == self.end_id:
                return "answering"
        return "undecided"


class ReasoningSplitter:
    """Splits streamed text into reasoning and answer. The result does not depend on where the stream is cut."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._held = ""  # text that may be the beginning of a tag
        self._strips_newlines = False  # from the end tag until the answer's first other character

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Takes the next text, and returns the new reasoning and the new answer."""
        text = self._held + text
        self._held = ""
        reasoning = ""
        if self._state == "undecided":
            text = self._read_start_tag(text, is_last)
        if self._state == "thinking":
            reasoning, text = self._read_reasoning(text, is_last)
        if self._strips_newlines:
            text = text.lstrip("\n")
            self._strips_newlines = not text
        return reasoning, text

    def _read_start_tag(self, text: str, is_last: bool) -> str:
        """Decides whether the model is thinking, if the text is long enough to tell. Returns the text left to read."""
        stripped = text.lstrip()
        if START.startswith(stripped) and not is_last:
            self._held = text
            return ""
        if stripped.startswith(START):
            self._state = "thinking"
            return stripped.removeprefix(START)
        self._state = "answering"
        return text

    def _read_reasoning(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns the text before the end tag, and the text after it."""
        reasoning, end_tag, answer = text.partition(END)
        if end_tag:
            self._state = "answering"
            self._strips_newlines = True
        elif not is_last:
            reasoning, self._held = without_beginning_of(END, reasoning)
        return reasoning, answer


def without_beginning_of(tag: str, text: str) -> tuple[str, str]:
    """Splits the text in two. The second half is its longest ending that could still grow into the tag."""
    for length in range(len(tag) - 1, 0, -1):
        if text.endswith(tag[:length]):
            return text[:-length], text[-length:]
    return text, ""
