"""Supports models that think between two tags, such as `<think>` and `</think>`, before they answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from intarsia.serving.tokenizer.tokenizer import Tokenizer

State = Literal["undecided", "thinking", "answering"]
# A tag among this many of a prompt's last ids is the template's, which may put white space after it.
_TAIL_IDS = 4
_ROW_ID = 0  # A prompt has this in place of an id at a row.


@dataclass(frozen=True)
class ReasoningFormat:
    start_tag: str
    end_tag: str
    label: str = ""  # This follows the start tag, and is not part of the reasoning.
    # If True, reasoning may begin after the answer has. Otherwise a tag in the answer is text that mentions it.
    may_recur: bool = False
    # If the request sets `force_nonempty_content`, reasoning that no answer follows also serves as the answer.
    may_stand_in_for_content: bool = False
    may_be_spelled: bool = False  # If True, the tokenizer need not have the tags as tokens.
    answer_tags: tuple[str, ...] = ()  # The model may put these two around its answer.
    stays_in_content: bool = False  # If True, the reasoning and its tags are not split off.


THINK_TAGS = ReasoningFormat("<think>", "</think>")


class CallTags(NamedTuple):
    """Holds the tags around a tool call. Each is empty if the format lacks it, or if no tool may be called."""

    start: str = ""
    end: str = ""


NO_CALLS = CallTags()


class Split(NamedTuple):
    reasoning: str
    answer: str
    # At the end of reasoning that was never closed, this is the rest of it, from where a tool call may begin.
    unclosed: str = ""


class Splitter(Protocol):
    """Splits streamed text into reasoning and answer. The result does not depend on where the stream is cut."""

    def feed(self, text: str, is_last: bool) -> Split:
        """Takes the next text, and returns the new reasoning and the new answer."""


class Thinking:
    """Expresses a reasoning format in one tokenizer's ids."""

    def __init__(self, reasoning_format: ReasoningFormat, tokenizer: Tokenizer) -> None:
        self.format = reasoning_format
        self._tokenizer = tokenizer
        self.markers: tuple[str, ...] = (
            reasoning_format.start_tag,
            reasoning_format.end_tag,
            *reasoning_format.answer_tags,
        )
        # After `opening_ids` the model is thinking, and after `end_ids` it has finished.
        self.opening_ids, self.end_ids = self._find_tag_ids()
        self.start_id = self.opening_ids[0]
        self.end_id = self.end_ids[-1]
        self.label_length = len(tokenizer.encode(reasoning_format.label, add_special_tokens=False))
        self._added_ids = np.array([*tokenizer.added.keys() - {_ROW_ID}])
        self._markup_ids = np.array([*self._added_ids, self.start_id, self.end_id])

    def state_after(self, prompt_ids: Sequence[int] | np.ndarray) -> State:
        """Returns the state in which generation starts.

        A chat template may open the thinking for the model, or close it at once to switch thinking off. A message
        that is continued may end within its reasoning. A tag that other markup follows belongs to an earlier message.
        """
        markup_places = np.flatnonzero(np.isin(prompt_ids, self._markup_ids))
        if not len(markup_places):
            return "undecided"
        last = int(markup_places[-1])
        is_at_end = len(prompt_ids) - last <= _TAIL_IDS + self.label_length
        if prompt_ids[last] == self.start_id and (is_at_end or self._begins_line(prompt_ids, last)):
            return "thinking"
        if prompt_ids[last] == self.end_id and is_at_end:
            return "answering"
        return "undecided"

    def ends_at(self, output_ids: list[int], index: int) -> bool:
        """Tells whether the token at this index ends the reasoning that is open before it."""
        return output_ids[index] == self.end_id

    def count_reasoning(self, output_ids: list[int], is_open: bool) -> int:
        """Counts an output's tokens of reasoning, with their tags. `is_open` says whether it begins with reasoning."""
        count = 0
        for index, token in enumerate(output_ids):
            if token == self.start_id and self.format.may_recur:
                is_open = output_ids[index : index + len(self.opening_ids)] == self.opening_ids
            count += is_open
            if self.ends_at(output_ids, index):
                is_open = False
        return count

    def splitter(self, state: State, call_tags: CallTags = NO_CALLS) -> Splitter:
        return ReasoningSplitter(state, self.format, call_tags)

    def _find_tag_ids(self) -> tuple[list[int], list[int]]:
        start_id = marker_id(self.format.start_tag, self._tokenizer)
        end_id = marker_id(self.format.end_tag, self._tokenizer)
        return [start_id], [end_id]

    def _begins_line(self, ids: Sequence[int] | np.ndarray, place: int) -> bool:
        """Tells whether a token follows markup or a line break, unlike a tag that a sentence mentions."""
        if place == 0:
            return True
        before = int(ids[place - 1])
        return before in self._tokenizer.added or self._tokenizer.token_text(before).endswith("\n")


class ReasoningSplitter:
    """Splits streamed text whose reasoning stands between two tags."""

    def __init__(
        self, state: State, reasoning_format: ReasoningFormat = THINK_TAGS, call_tags: CallTags = NO_CALLS
    ) -> None:
        self._format = reasoning_format
        self._call_tags = call_tags
        # This method reads the next text. It returns the text that it leaves to the next method, if any.
        self._read = self._read_start
        if state == "thinking":
            self._read = self._read_reasoning
        self._held = ""  # This text cannot be sorted yet.
        self._new = dict.fromkeys(Split._fields, "")
        self._has_answer = False
        self._has_reasoned = False
        self._last_reasoning = ""  # Only the last character is kept.
        self._separator = ""  # This keeps the next reasoning apart from an earlier one.

    def feed(self, text: str, is_last: bool) -> Split:
        text = self._held + text
        self._held = ""
        while text:
            text = self._read(text, is_last)
        split = Split(**self._new)
        self._new = dict.fromkeys(Split._fields, "")
        return split

    def _read_start(self, text: str, is_last: bool) -> str:
        """Decides whether reasoning comes before the answer, if the text is long enough to tell."""
        start_tag = self._format.start_tag
        if self._has_reasoned:
            text = text.lstrip("\n")
        stripped = text.lstrip()
        if stripped.startswith(start_tag):
            self._read = self._read_label
            return stripped.removeprefix(start_tag)
        # Gemma sometimes writes the label without the start tag. Only the end tag tells that from an answer.
        label = self._format.label
        has_label = bool(label) and stripped.startswith(label)
        if has_label and self._format.end_tag in stripped:
            self._read = self._read_label
            return stripped
        if (has_label or start_tag.startswith(stripped) or label.startswith(stripped)) and not is_last:
            self._held = text
            return ""
        self._has_answer = True
        self._read = self._read_answer
        return text

    def _read_label(self, text: str, is_last: bool) -> str:
        label = self._format.label
        label_without_reasoning = label.strip() + self._format.end_tag
        if (label.startswith(text) or label_without_reasoning.startswith(text)) and not is_last:
            self._held = text
            return ""
        self._read = self._read_reasoning
        if self._last_reasoning.strip():
            self._separator = "\n"
        if text.startswith(label_without_reasoning):
            return text.removeprefix(label.strip())
        return text.removeprefix(label)

    def _read_reasoning(self, text: str, is_last: bool) -> str:
        reasoning, end_tag, rest = text.partition(self._format.end_tag)
        if end_tag:
            self._add_reasoning(reasoning)
            self._has_reasoned = True
            self._read = self._read_answer if self._has_answer else self._read_start
            return rest

        # Some models call a tool without closing their reasoning. A call is held, since the end tag may still follow.
        call_tag = self._call_tags.start
        if call_tag and call_tag in text:
            reasoning = text[: text.index(call_tag)]
        elif not is_last:
            reasoning, _ = without_beginning_of_any((self._format.end_tag, call_tag), text)
        self._add_reasoning(reasoning)
        if is_last:
            self._new["unclosed"] = text.removeprefix(reasoning)
        else:
            self._held = text.removeprefix(reasoning)
        return ""

    def _read_answer(self, text: str, is_last: bool) -> str:
        if not self._format.may_recur:
            self._new["answer"] += text
            return ""
        tag, rest = self._answer_until((self._format.start_tag, self._call_tags.start), text, is_last)
        if tag == self._format.start_tag:
            self._read = self._read_label
        elif tag:
            self._new["answer"] += tag
            self._read = self._read_call
        return rest

    def _read_call(self, text: str, is_last: bool) -> str:
        """Passes a tool call on as it is, since its arguments may hold the tag that begins reasoning."""
        tag, rest = self._answer_until((self._call_tags.end,), text, is_last)
        if tag:
            self._new["answer"] += tag
            self._read = self._read_answer
        return rest

    def _answer_until(self, tags: Sequence[str], text: str, is_last: bool) -> tuple[str, str]:
        """Adds the text before the first of the tags to the answer. Returns that tag, if any, and the text after it."""
        found = [tag for tag in tags if tag and tag in text]
        tag = rest = ""
        if found:
            text, tag, rest = text.partition(min(found, key=text.index))
        elif not is_last:
            text, self._held = without_beginning_of_any(tags, text)
        self._new["answer"] += text
        return tag, rest

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._new["reasoning"] += self._separator + text
            self._separator = ""
            self._last_reasoning = text[-1]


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
