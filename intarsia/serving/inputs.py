"""The door: each form of prompt is checked here and becomes ids plus spans."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Float

from intarsia.serving.draft import Draft, Piece, cut
from intarsia.serving.errors import InputError
from intarsia.serving.limits import Limits
from intarsia.serving.rules import check_ids
from intarsia.serving.tensors import to_array
from intarsia.serving.tensors.types import is_float
from intarsia.serving.tokenizer import Tokenizer

_KEYS = ("prompt", "prompt_token_ids", "prompt_embeds", "prompt_is_token_ids", "prompt_parts", "cache_salt")
_PART_CONTENT = {"text": "text", "token_ids": "token_ids", "prompt_embeds": "data"}


@dataclass(frozen=True)
class Tokenization:
    """vLLM's `tokenization_kwargs`. Truncation cuts rows as it cuts tokens."""

    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None

    def __post_init__(self) -> None:
        keep = self.truncate_prompt_tokens
        if keep is not None and not (isinstance(keep, Integral) and (keep >= 1 or keep == -1)):
            raise InputError(f"truncate_prompt_tokens must be -1 or from 1 up, got {keep!r}.", "truncate_prompt_tokens")
        if self.truncation_side not in (None, "left", "right"):
            raise InputError("truncation_side must be 'left' or 'right'.", "truncation_side")


class PromptReader:
    def __init__(self, limits: Limits, tokenizer: Tokenizer | None, accepts_rows: bool) -> None:
        self._limits, self._tokenizer, self._accepts_rows = limits, tokenizer, accepts_rows

    def read(self, given: Any, how: Tokenization) -> Draft:
        form = _as_form(given)
        field = next((key for key in ("prompt_parts", "prompt_embeds") if key in form), "prompt")
        text, pinned = form.get("prompt") if field == "prompt" else None, 0
        if field == "prompt_parts":
            pieces = self._parts(form[field], how)
        elif field == "prompt_embeds":
            pieces = self._embeds(form)
        elif "prompt_token_ids" in form:
            pieces = [self._ids(form["prompt_token_ids"], "prompt_token_ids")]
        else:
            pieces = [self._text(text, field, how, how.add_special_tokens)]
            # As in a tokenizer's own truncation, a text keeps its BOS.
            pinned = len(self._tokenizer.leading_ids) if self._tokenizer and how.add_special_tokens else 0

        total = sum(map(len, pieces))
        length = self._kept(total, field, how)
        head = length if how.truncation_side == "right" else min(pinned, length)
        pieces = [*cut(pieces, 0, head), *cut(pieces, total - length + head, total)]
        salt = _salt(form.get("cache_salt"))
        return Draft(pieces, self._limits.activation_dtype, text if length == total else None, salt)

    def _parts(self, parts: Any, how: Tokenization) -> list[Piece]:
        if not isinstance(parts, list | tuple):
            raise InputError(f"prompt_parts must be a list, got {type(parts).__name__}.", "prompt_parts")
        pieces = []
        for index, part in enumerate(parts):
            field = f"prompt_parts[{index}]"
            kind, content = _part_kind(part, field)
            if kind == "text":
                piece = self._text(content, field, how, add_special_tokens=False)
                if index == 0 and how.add_special_tokens and self._tokenizer:
                    pieces.append(self._ids(self._tokenizer.leading_ids, field))
                pieces.append(piece)
            else:
                pieces.append(
                    self._ids(content, field) if kind == "token_ids" else Piece(field, rows=self._rows(content, field))
                )
        return pieces

    def _embeds(self, form: dict[str, Any]) -> list[Piece]:
        rows = self._rows(form["prompt_embeds"], "prompt_embeds")
        if "prompt_token_ids" not in form:
            return [Piece("prompt_embeds", rows=rows)]
        ids = _vector(form["prompt_token_ids"], "prompt_token_ids", "iu", len(rows))
        if "prompt_is_token_ids" not in form:
            return [Piece("prompt_embeds", self._ids(ids, "prompt_token_ids").ids, rows)]
        # Under a mask, the other value at each position is filler, and is not looked at.
        is_token = _vector(form["prompt_is_token_ids"], "prompt_is_token_ids", "biu", len(rows)).astype(bool)
        edges = [0, *(np.flatnonzero(np.diff(is_token)) + 1).tolist(), len(rows)]
        return [
            self._ids(ids[start:end], "prompt_token_ids")
            if is_token[start]
            else Piece("prompt_embeds", rows=rows[start:end])
            for start, end in pairwise(edges)
        ]

    def _text(self, text: Any, field: str, how: Tokenization, add_special_tokens: bool) -> Piece:
        if not isinstance(text, str):
            raise InputError(f"{field} must be text, got {type(text).__name__}.", field)
        if self._tokenizer is None:
            raise InputError(f"{field} is text, but no tokenizer is loaded; send ids or rows.", field)
        most = self._limits.max_model_len - 1
        if how.truncate_prompt_tokens is None and self._tokenizer.surely_exceeds(text, most):
            raise InputError(f"{field} has {len(text)} characters; expected text of at most {most} tokens.", field)
        return self._ids(self._tokenizer.encode(text, add_special_tokens, field), field)

    def _ids(self, given: Any, field: str) -> Piece:
        ids = _vector(given, field, "iu")
        check_ids(ids, field, self._limits.vocab_size)
        return Piece(field, ids)

    def _rows(self, given: Any, field: str) -> Float[np.ndarray, "tokens hidden"]:
        if not self._accepts_rows:
            raise InputError(f"{field} holds rows, which enable_prompt_embeds=False has switched off.", field)
        rows, width = to_array(given, field), self._limits.hidden_size
        if not is_float(rows.dtype):
            raise InputError(f"{field} has the element type {rows.dtype.name}; expected floats.", field)
        if rows.shape[-1:] != (width,) or rows.ndim < 2 or rows.shape[:-2] not in ((), (1,)):
            raise InputError(f"{field} has the shape {rows.shape}; expected (T, {width}) or (1, T, {width}).", field)
        if rows.size == 0:
            raise InputError(f"{field} has the shape {rows.shape}; expected at least one row.", field)
        return rows[0] if rows.ndim == 3 else rows

    def _kept(self, total: int, field: str, how: Tokenization) -> int:
        most, keep = self._limits.max_model_len - 1, how.truncate_prompt_tokens
        length = total if keep is None else min(total, most if keep == -1 else keep)
        if length == 0:
            raise InputError(f"{field} is empty; expected at least one token or row.", field)
        if length > most:
            raise InputError(
                f"{field} has {length} positions; expected at most {most}, since the model's maximum context "
                f"length is {most + 1} and the output needs one.",
                field,
            )
        return length


def _as_form(given: Any) -> dict[str, Any]:
    if isinstance(given, str | list | tuple):
        return {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
    if not isinstance(given, Mapping):
        raise InputError(
            f"A prompt must be text, a list of ids or a dict, got {type(given).__name__}. "
            "Rows go in {'prompt_embeds': rows}.",
            "prompt",
        )
    form = {key: value for key, value in given.items() if value is not None}
    if unknown := [key for key in form if key not in _KEYS and not _is_empty_dict(form[key])]:
        raise InputError(f"The prompt key {unknown[0]!r} is not supported; these are: {', '.join(_KEYS)}.", unknown[0])
    if isinstance(form.get("prompt"), str) and not form["prompt"] and form.keys() & {"prompt_embeds", "prompt_parts"}:
        del form["prompt"]
    content = sorted((form.keys() & _KEYS) - {"cache_salt"})
    if not content:
        raise InputError("The prompt has no prompt, prompt_token_ids, prompt_embeds or prompt_parts.", "prompt")
    if "prompt_parts" in form and len(content) > 1:
        raise InputError(f"prompt_parts stands alone, but the prompt has {' and '.join(content)}.", "prompt_parts")
    if "prompt_is_token_ids" in form and not form.keys() >= {"prompt_embeds", "prompt_token_ids"}:
        raise InputError("prompt_is_token_ids needs both prompt_embeds and prompt_token_ids.", "prompt_is_token_ids")
    return form


def _is_empty_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and not value


def _part_kind(part: Any, field: str) -> tuple[str, Any]:
    """A part is a typed dict, as over HTTP, or bare text, ids or rows."""
    if isinstance(part, Mapping):
        kind = part.get("type")
        if not isinstance(kind, str) or kind not in _PART_CONTENT:
            raise InputError(f"{field} must have one of these as its type: {', '.join(_PART_CONTENT)}.", field)
        if part.get(_PART_CONTENT[kind]) is None:
            raise InputError(f"{field} is of type {kind}, and so needs {_PART_CONTENT[kind]!r}.", field)
        return kind, part[_PART_CONTENT[kind]]
    if isinstance(part, str):
        return "text", part
    array = to_array(part, field)
    return "token_ids" if array.ndim == 1 and (array.dtype.kind in "iu" or not array.size) else "prompt_embeds", array


def _vector(given: Any, field: str, kinds: str, length: int | None = None) -> np.ndarray:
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


def _salt(salt: Any) -> str | None:
    if salt is not None and not (isinstance(salt, str) and re.fullmatch(r"[^@/\\\0]{1,128}", salt)):
        raise InputError("cache_salt must be 1 to 128 characters, none of them @, /, \\ or NUL.", "cache_salt")
    return salt
