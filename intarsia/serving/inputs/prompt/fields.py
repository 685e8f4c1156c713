"""Lists the keys that a prompt may have, and makes the checks of them that need no model."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from intarsia.serving.inputs.tensors.conversion import is_array_of_numbers, is_array_of_rows, to_array
from intarsia.serving.types.errors import InputError

_CONTENT_KEYS = ("prompt", "prompt_token_ids", "prompt_embeds", "prompt_is_token_ids", "prompt_parts")
_MEDIA_KEYS = ("multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs", "media_io_kwargs")
_KEYS = (*_CONTENT_KEYS, "position_ids", *_MEDIA_KEYS, "cache_salt")
_MESSAGES_ADVICE = "A prompt cannot be a message, or a list of them. Give messages to chat."
_IDS_ADVICE = "Give each prompt's ids without padding, as a list or as {'prompt_token_ids': ids}."


def read_fields(given: Any) -> dict[str, Any]:
    """Makes a dict of any prompt but a chat, without the keys that say nothing."""
    if isinstance(given, str):
        return {"prompt": given}
    if is_array_of_rows(given):
        return {"prompt_embeds": given}
    if isinstance(given, list | tuple) or is_array_of_numbers(given):
        _check_is_one_list_of_ids(given)
        return {"prompt_token_ids": given}
    if not isinstance(given, Mapping):
        raise InputError(f"A prompt must be text, ids, rows or a dict, got {type(given).__name__}.", "prompt")
    if "role" in given:
        raise InputError(_MESSAGES_ADVICE, "prompt")
    if "input_ids" in given:
        raise InputError(f"The prompt is a tokenizer's output. {_IDS_ADVICE}", "prompt")
    fields = {key: value for key, value in given.items() if not _is_unset(value)}
    for key in fields:
        if key not in _KEYS:
            raise InputError(f"The prompt key {key!r} is not supported; these are: {', '.join(_KEYS)}.", key)
    has_empty_text = isinstance(fields.get("prompt"), str) and not fields["prompt"]
    if has_empty_text and ("prompt_embeds" in fields or "prompt_parts" in fields):
        del fields["prompt"]
    _check_combination(set(fields))
    return fields


def _check_is_one_list_of_ids(given: Any) -> None:
    """Refuses the other lists that users give as a prompt, and says where each belongs."""
    if not isinstance(given, list | tuple):
        if given.ndim > 1 and len(given) > 1:
            raise InputError(f"The prompt is a batch of the shape {tuple(given.shape)}. {_IDS_ADVICE}", "prompt")
    elif given and isinstance(given[0], Mapping) and "role" in given[0]:
        raise InputError(_MESSAGES_ADVICE, "prompt")
    elif given and (isinstance(given[0], str | Mapping) or is_array_of_rows(given[0])):
        raise InputError("A prompt that is a list must be ids. Parts go in {'prompt_parts': [...]}.", "prompt")


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, Mapping) and not value)


def _check_combination(keys: set[str]) -> None:
    content = sorted(keys.intersection(_CONTENT_KEYS))
    if not content:
        raise InputError("The prompt has no prompt, prompt_token_ids, prompt_embeds or prompt_parts.", "prompt")
    if "prompt_parts" in keys and len(content) > 1:
        raise InputError(f"prompt_parts stands alone, but the prompt has {' and '.join(content)}.", "prompt_parts")
    if "prompt_embeds" in keys and keys & {"multi_modal_data", "multi_modal_uuids"}:
        raise InputError(
            "Images and audio have no place in prompt_embeds; use prompt_parts for both.", "multi_modal_data"
        )
    if "position_ids" in keys and "prompt_embeds" not in keys:
        raise InputError("position_ids go beside prompt_embeds, or into a part of that type.", "position_ids")
    if "prompt_is_token_ids" in keys and not keys >= {"prompt_embeds", "prompt_token_ids"}:
        raise InputError("prompt_is_token_ids needs both prompt_embeds and prompt_token_ids.", "prompt_is_token_ids")


def read_vector(given: Any, field: str, dtype_kinds: str, length: int | None = None) -> np.ndarray:
    """Reads a flat array whose `dtype.kind` is one of `dtype_kinds`."""
    vector = None
    if not isinstance(given, str | bytes):  # `to_array` would take these for a file.
        with suppress(InputError):
            vector = to_array(given, field)
    if vector is not None and vector.ndim == 2 and len(vector) == 1:  # A tokenizer's return_tensors adds a batch axis.
        vector = vector[0]
    if vector is None or vector.ndim != 1 or (len(vector) and vector.dtype.kind not in dtype_kinds):
        expected = "booleans" if "b" in dtype_kinds else "token ids"
        raise InputError(f"{field} must be a flat list of {expected}.", field)
    if length is not None and len(vector) != length:
        raise InputError(f"{field} has {len(vector)} entries; expected {length}, one per row of prompt_embeds.", field)
    return vector


def read_salt(salt: Any) -> str | None:
    if salt is None:
        return None
    if not isinstance(salt, str) or not re.fullmatch(r"[^@/\\\0]{1,128}", salt):
        raise InputError("cache_salt must be 1 to 128 characters, none of them @, /, \\ or NUL.", "cache_salt")
    return salt
