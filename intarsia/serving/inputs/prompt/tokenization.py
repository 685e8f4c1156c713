"""Holds the options for tokenizing and truncating a prompt, and the limit on its length that follows from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from intarsia.serving.types.errors import InputError
from intarsia.serving.types.sampling_params import SamplingParams

_TOKENIZATION_KWARGS = {"add_special_tokens", "truncate_prompt_tokens", "truncation_side"}
_MAX_CONTEXTS_BEFORE_TRUNCATION = 4


@dataclass(frozen=True)
class Tokenization:
    """Holds vLLM's `tokenization_kwargs`. Truncation cuts rows as it cuts tokens."""

    # None adds them to a text, and to a chat only where the model's processor would.
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    # Users cannot set this. A prompt that is only pooled may fill the context, and by default keeps its beginning.
    for_pooling: bool = False
    # Users cannot set this either. This many of a chat's last tokens survive truncation, since an embedding model may
    # pool there.
    chat_ending: int = 0
    parts_ending: int = 0  # This is the same for `prompt_parts`, which a pair's special tokens may end.

    def __post_init__(self) -> None:
        keep = self.truncate_prompt_tokens
        is_count = isinstance(keep, Integral) and (keep >= 1 or keep == -1)
        if keep is not None and not is_count:
            raise InputError(f"truncate_prompt_tokens must be -1 or from 1 up, got {keep!r}.", "truncate_prompt_tokens")
        if self.truncation_side not in (None, "left", "right"):
            raise InputError("truncation_side must be 'left' or 'right'.", "truncation_side")

    @classmethod
    def of(cls, given: "Mapping[str, Any] | Tokenization | None") -> "Tokenization":
        if isinstance(given, Tokenization):
            return given
        kwargs = given or {}
        if unknown := set(kwargs) - _TOKENIZATION_KWARGS:
            raise InputError(f"The tokenization_kwargs {sorted(unknown)} are not supported.", "tokenization_kwargs")
        return cls(**kwargs)

    @property
    def keeps_beginning(self) -> bool:
        if self.truncation_side is None:
            return self.for_pooling
        return self.truncation_side == "right"

    def kept_ends(self, length: int, leading: int, trailing: int) -> tuple[int, int]:
        """Splits a truncated prompt's length into the positions from its beginning and those from its end.

        As in a tokenizer's own truncation, the `leading` and `trailing` special tokens stay, such as BOS and EOS.
        """
        if self.keeps_beginning:
            tail = min(trailing, length)
            return length - tail, tail
        head = min(leading, length)
        return head, length - head


@dataclass(frozen=True)
class LengthLimit:
    """Says how long one prompt may be."""

    context_length: int
    explanation: str  # Each error ends with this sentence.
    tokenization: Tokenization

    @property
    def max_positions(self) -> int:
        if self.tokenization.for_pooling:
            return self.context_length
        return self.context_length - 1  # The output needs a position.

    @property
    def truncates(self) -> bool:
        return self.tokenization.truncate_prompt_tokens is not None

    def check_so_far(self, length: int, field: str) -> None:
        """Refuses a prompt that is already too long, which spares fetching and decoding the rest of it."""
        most = self.max_positions
        if self.truncates:
            most = _MAX_CONTEXTS_BEFORE_TRUNCATION * self.context_length - 1
        if length > most:
            message = f"{field} has {length} positions or more; expected at most {most}. {self.explanation}"
            raise InputError(message, field)

    def kept_length(self, full_length: int, params: SamplingParams, field: str) -> int:
        """Returns the length after truncation, which must fit the context together with the steps after it."""
        steps = params.steps_after_prompt
        most = self.max_positions
        keep = self.tokenization.truncate_prompt_tokens
        if keep == -1:
            keep = max(most - steps, 1)
        length = full_length if keep is None else min(full_length, keep)
        if length == 0:
            raise InputError(f"{field} is empty; expected at least one token or row.", field)
        if length > most:
            raise InputError(f"{field} has {length} positions; expected at most {most}. {self.explanation}", field)
        room = most - length
        for name in ("latent_steps", "soft_steps"):
            count = getattr(params, name)
            if count > room:
                raise InputError(f"{name} is {count}, but the prompt leaves room for {room}. {self.explanation}", name)
            room -= count
        return length
