"""The keys that a prompt may have, and the checks of those that need no model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from intarsia.serving.errors import InputError
from intarsia.serving.intake.tensors import to_array

_CONTENT_KEYS = ("prompt", "prompt_token_ids", "prompt_embeds", "prompt_is_token_ids", "prompt_parts")
_KEYS = (*_CONTENT_KEYS, "multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs", "cache_salt")
_TOKENIZATION_KWARGS = {"add_special_tokens", "truncate_prompt_tokens", "truncation_side"}


@dataclass(frozen=True)
class Tokenization:
    """vLLM's `tokenization_kwargs`. Truncation cuts rows as it cuts tokens."""

    # None adds them to a text, and to a chat only where the model's processor would.
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    # Not the user's to set. A prompt that is only pooled may fill the context, and by default keeps its beginning.
    for_pooling: bool = False

    def __post_init__(self) -> None:
        keep = self.truncate_prompt_tokens
        if keep is not None and not (isinstance(keep, Integral) and (keep >= 1 or keep == -1)):
            raise InputError(f"truncate_prompt_tokens must be -1 or from 1 up, got {keep!r}.", "truncate_prompt_tokens")
        if self.truncation_side not in (None, "left", "right"):
            raise InputError("truncation_side must be 'left' or 'right'.", "truncation_side")

    @classmethod
    def of(cls, given: "Mapping[str, Any] | Tokenization | None") -> "Tokenization":
        if isinstance(given, Tokenization):
            return given
        if unknown := set(given or ()) - _TOKENIZATION_KWARGS:
            raise InputError(f"The tokenization_kwargs {sorted(unknown)} are not supported.", "tokenization_kwargs")
        return cls(**given or {})

    @property
    def keeps_beginning(self) -> bool:
        return self.truncation_side == "right" or (self.for_pooling and self.truncation_side is None)

    def plain(self) -> "Tokenization":
        return replace(self, add_special_tokens=False)


def as_form(given: Any) -> dict[str, Any]:
    if isinstance(given, str | list | tuple):
        return {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
    if not isinstance(given, Mapping):
        raise InputError(
            f"A prompt must be text, a list of ids or a dict, got {type(given).__name__}. "
            "Rows go in {'prompt_embeds': rows}.",
            "prompt",
        )
    form = {key: value for key, value in given.items() if value is not None and not _is_empty_dict(value)}
    if unknown := [key for key in form if key not in _KEYS]:
        raise InputError(f"The prompt key {unknown[0]!r} is not supported; these are: {', '.join(_KEYS)}.", unknown[0])
    if isinstance(form.get("prompt"), str) and not form["prompt"] and form.keys() & {"prompt_embeds", "prompt_parts"}:
        del form["prompt"]
    content = sorted(form.keys() & _CONTENT_KEYS)
    if not content:
        raise InputError("The prompt has no prompt, prompt_token_ids, prompt_embeds or prompt_parts.", "prompt")
    if "prompt_parts" in form and len(content) > 1:
        raise InputError(f"prompt_parts stands alone, but the prompt has {' and '.join(content)}.", "prompt_parts")
    if "prompt_embeds" in form and form.keys() & {"multi_modal_data", "multi_modal_uuids"}:
        raise InputError("Images have no place in prompt_embeds; use prompt_parts for both.", "multi_modal_data")
    if "prompt_is_token_ids" in form and not form.keys() >= {"prompt_embeds", "prompt_token_ids"}:
        raise InputError("prompt_is_token_ids needs both prompt_embeds and prompt_token_ids.", "prompt_is_token_ids")
    return form


def _is_empty_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and not value


def read_vector(given: Any, field: str, kinds: str, length: int | None = None) -> np.ndarray:
    try:
        vector = np.asarray(None) if isinstance(given, str | bytes) else to_array(given, field)
    except InputError:
        vector = np.asarray(None)
    if vector.ndim == 2 and len(vector) == 1:  # as a tokenizer's return_tensors gives it
        vector = vector[0]
    if vector.ndim != 1 or (len(vector) and vector.dtype.kind not in kinds):
        raise InputError(f"{field} must be a flat list of {'booleans' if 'b' in kinds else 'token ids'}.", field)
    if length is not None and len(vector) != length:
        raise InputError(f"{field} has {len(vector)} entries; expected {length}, one per row of prompt_embeds.", field)
    return vector


def read_salt(salt: Any) -> str | None:
    if salt is not None and not (isinstance(salt, str) and re.fullmatch(r"[^@/\\\0]{1,128}", salt)):
        raise InputError("cache_salt must be 1 to 128 characters, none of them @, /, \\ or NUL.", "cache_salt")
    return salt
