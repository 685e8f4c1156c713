"""Support for models that think between two tags, such as `<think>` and `</think>`, before they answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

import numpy as np

from intarsia.serving.tokenizer import Tokenizer

State = Literal["undecided", "thinking", "answering"]
# How many of a prompt's last ids are searched for a tag. A template may put white space after its tag.
_TAIL_IDS = 4


@dataclass(frozen=True)
class ReasoningFormat:
    start_tag: str
    end_tag: str
    label: str = ""  # follows the start tag, and is not part of the reasoning
    # If the request sets `force_nonempty_content`, reasoning that no answer follows also serves as the answer.
    may_stand_in_for_content: bool = False


THINK_TAGS = ReasoningFormat("<think>", "</think>")


class Splitter(Protocol):
    """Splits streamed text into reasoning and answer. The result does not depend on where the stream is cut."""

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Takes the next text, and returns the new reasoning and the new answer."""


class Thinking:
    """A reasoning format, in one tokenizer's ids."""

    may_recur: ClassVar[bool] = False  # False if only the start of an output can be reasoning

    def __init__(self, reasoning_format: ReasoningFormat, tokenizer: Tokenizer) -> None:
        self.format = reasoning_format
        self.markers: tuple[str, ...] = (reasoning_format.start_tag, reasoning_format.end_tag)
        self.start_id = marker_id(reasoning_format.start_tag, tokenizer)
        self.end_id = marker_id(reasoning_format.end_tag, tokenizer)
        self.opening_ids = [self.start_id]  # the tokens after which the model is thinking
        self.label_length = len(tokenizer.encode(reasoning_format.label, add_special_tokens=False))

    def state_after(self, prompt_ids: Sequence[int] | np.ndarray) -> State:
        """The state in which generation starts.

        A chat template may open the thinking for the model, or close it at once to switch thinking off.
        """
        for token in reversed(prompt_ids[-_TAIL_IDS - self.label_length :]):
            if token == self.start_id:
                return "thinking"
            if token == self.end_id:
                return "answering"
        return "undecided"

    def splitter(self, state: State, call_tag: str = "") -> Splitter:
        return ReasoningSplitter(state, self.format, call_tag)


class ReasoningSplitter:
    """The `Splitter` for reasoning between two tags."""

    def __init__(self, state: State, reasoning_format: ReasoningFormat = THINK_TAGS, call_tag: str = "") -> None:
        """Some models call a tool without closing their reasoning. `call_tag` is how such a call begins."""
        self._state = state
        self._format = reasoning_format
        self._call_tag = call_tag
        self._held = ""  # text that may be the beginning of a tag, or a call
        self._strips_newlines = False  # from the end tag until the answer's first other character

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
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
        start_tag = self._format.start_tag
        stripped = text.lstrip()
        if (start_tag + self._format.label).startswith(stripped) and not is_last:
            self._held = text
            return ""
        if stripped.startswith(start_tag):
            self._state = "thinking"
            return stripped.removeprefix(start_tag).removeprefix(self._format.label)
        self._state = "answering"
        return text

    def _read_reasoning(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns the text before the end tag, and the text after it."""
        reasoning, end_tag, answer = text.partition(self._format.end_tag)
        if end_tag:
            self._state = "answering"
            self._strips_newlines = True
            return reasoning, answer

        # A call is only a thought if the end tag follows it, so it is held until that is known.
        call = ""
        if self._call_tag:
            reasoning, call_tag, rest = text.partition(self._call_tag)
            call = call_tag + rest
        if is_last:
            return reasoning, call
        if call:
            self._held = call
        else:
            reasoning, self._held = without_beginning_of_any((self._format.end_tag, self._call_tag), text)
        return reasoning, ""


def marker_id(marker: str, tokenizer: Tokenizer) -> int:
    token = tokenizer.backend.token_to_id(marker)
    if token is None:
        raise ValueError(f"reasoning_parser needs a tokenizer with the token {marker}.")
    return token


def without_beginning_of(tag: str, text: str) -> tuple[str, str]:
    """Splits the text in two. The second half is its longest ending that could still grow into the tag."""
    for length in range(len(tag) - 1, 0, -1):
        if text.endswith(tag[:length]):
            return text[:-length], text[-length:]
    return text, ""


def without_beginning_of_any(tags: Sequence[str], text: str) -> tuple[str, str]:
    splits = [without_beginning_of(tag, text) for tag in tags]
    return max(splits, key=lambda split: len(split[1]))
