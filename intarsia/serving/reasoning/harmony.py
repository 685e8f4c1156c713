"""Reads Harmony, the format of gpt-oss: an output is a series of messages, and each header says what one is for.

    <|channel|>analysis<|message|>REASONING<|end|>
    <|start|>assistant<|channel|>final<|message|>ANSWER
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>

The prompt ends with the first message's `<|start|>assistant`.
"""

import copy
import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from intarsia.serving.reasoning.thinking import (
    NO_CALLS,
    CallTags,
    ReasoningFormat,
    Split,
    Splitter,
    State,
    Thinking,
    marker_id,
    without_beginning_of_any,
)
from intarsia.serving.tokenizer.tokenizer import Tokenizer

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, "<|return|>")
HARMONY = ReasoningFormat(CHANNEL, END, may_recur=True)

_ROLE = "assistant"
_ANY_MARKER = re.compile("(" + "|".join(map(re.escape, MARKERS)) + ")")
# This matches a header that names nothing but a role and a channel, or that was cut off within them.
_PLAIN_HEADER = re.compile(rf"({re.escape(START)}\w*)?({re.escape(CHANNEL)}\w*)?")
# This matches JSON that ends within a string.
_OPEN_STRING = re.compile(r'\s*\{(?:[^"]+|"(?:[^"\\]+|\\.)*+")*+"', re.DOTALL)

_Kind = Literal["reasoning", "content", "call"]


class Harmony(Thinking):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(HARMONY, tokenizer)
        self.markers = MARKERS
        self._message_id = marker_id(MESSAGE, tokenizer)
        self.opening_ids = self._header_ids("analysis", tokenizer)
        self.answer_header_ids = self._header_ids("final", tokenizer)
        self.role_ids = [marker_id(START, tokenizer), *tokenizer.encode(_ROLE, add_special_tokens=False)]

    def state_after(self, prompt_ids: Sequence[int] | np.ndarray) -> State:
        if list(prompt_ids[-len(self.role_ids) :]) == self.role_ids:
            return "undecided"
        if list(prompt_ids[-len(self.opening_ids) :]) == self.opening_ids:
            return "thinking"
        return "answering"

    def splitter(self, state: State, call_tags: CallTags = NO_CALLS) -> Splitter:
        return HarmonySplitter(state)

    def _header_ids(self, channel: str, tokenizer: Tokenizer) -> list[int]:
        return [self.start_id, *tokenizer.encode(channel, add_special_tokens=False), self._message_id]


class HarmonySplitter:
    """Sorts the messages into reasoning and answer.

    A message with a recipient is a call. It joins the answer as `<|start|>HEADER<|message|>BODY<|call|>`, for the tool
    parser to read.
    """

    def __init__(self, state: State) -> None:
        self._header: str | None = "" if state == "undecided" else None  # This is None within a message's body.
        self._kind: _Kind = "reasoning" if state == "thinking" else "content"
        self._held = ""  # This text may be the beginning of a marker.
        self._new = {"reasoning": "", "answer": ""}
        self._kinds_with_text: set[_Kind] = set()
        self._body_has_text = False
        self._arguments = ""  # If the message is a call, this is its body so far.

    def feed(self, text: str, is_last: bool) -> Split:
        text = self._held + text
        if not is_last:
            text, self._held = without_beginning_of_any(MARKERS, text)
        for piece in _ANY_MARKER.split(text):
            self._read(piece)
        if is_last:
            self._end_message()
        new = self._new
        self._new = {"reasoning": "", "answer": ""}
        return Split(**new)

    def _read(self, piece: str) -> None:
        """Reads one marker, or text without any. A marker within a string of a call's arguments is text."""
        if piece in MARKERS and _OPEN_STRING.match(self._arguments):
            self._write(piece)
            self._arguments = '{"'  # From here on, it matters only that the string is open.
        elif piece not in MARKERS or piece == CONSTRAIN:
            if self._header is None:
                self._write(piece)
                if self._kind == "call":
                    self._arguments += piece
            else:
                self._header += piece
        elif piece == MESSAGE:
            self._begin_body()
        elif piece == CHANNEL and self._header is not None:
            self._header += piece
        else:
            self._end_message()
            self._header = piece if piece in (START, CHANNEL) else ""

    def _begin_body(self) -> None:
        header = self._header
        if header is None:
            return
        self._header = None
        self._body_has_text = False
        if "to=" in header:
            self._kind = "call"
            self._write(START + header.removeprefix(START + _ROLE) + MESSAGE)
        elif f"{CHANNEL}analysis" in header:
            self._kind = "reasoning"
        else:
            self._kind = "content"

    def _end_message(self) -> None:
        self._arguments = ""
        if self._header is None:
            if self._kind == "call":
                self._write(CALL)
        elif not _PLAIN_HEADER.fullmatch(self._header.strip()):
            # No body came, so this is a call that was cut off, or text outside any message.
            self._kind = "content"
            self._body_has_text = False
            self._write(self._header.removeprefix(START + _ROLE))

    def _write(self, text: str) -> None:
        if not text:
            return
        is_later_message = not self._body_has_text and self._kind in self._kinds_with_text
        if is_later_message:
            text = "\n" + text
        self._body_has_text = True
        self._kinds_with_text.add(self._kind)
        self._new["reasoning" if self._kind == "reasoning" else "answer"] += text


class HarmonyMatcher:
    """Stands in for an llguidance matcher, and leads up to it with a free analysis message and the next header."""

    def __init__(self, matcher: Any, harmony: Harmony, state: State, mask_words: int) -> None:
        self._matcher = matcher
        self._end_id = harmony.end_id
        self._mask_words = mask_words
        # These tokens must come before the matcher's own. None stands for the analysis, up to its end marker.
        self._lead: list[int | None] = [None, *harmony.role_ids]
        if state == "undecided":
            self._lead = [*harmony.opening_ids, *self._lead]
        writes_its_own_header = matcher.validate_tokens([harmony.start_id]) == 1  # A grammar for calls does.
        if not writes_its_own_header:
            self._lead += harmony.answer_header_ids

    def deep_copy(self) -> "HarmonyMatcher":
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        other._lead = self._lead.copy()
        return other

    def consume_token(self, token: int) -> bool:
        if not self._lead:
            return self._matcher.consume_token(token)
        expected = self._lead[0]
        if expected is not None or token == self._end_id:
            del self._lead[0]
        return expected in (None, token)

    def compute_bitmask(self) -> bytes:
        if not self._lead:
            return self._matcher.compute_bitmask()
        allowed = np.zeros(self._mask_words, np.uint32)
        expected = self._lead[0]
        if expected is None:
            return (~allowed).tobytes()
        word, bit = divmod(expected, 32)
        allowed[word] = 1 << bit
        return allowed.tobytes()

    def is_error(self) -> bool:
        return self._matcher.is_error()

    def get_error(self) -> str:
        return self._matcher.get_error()
