"""The parts of a message or of `prompt_parts`, sorted by kind and not yet decoded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from PIL import Image

from intarsia.serving.errors import InputError
from intarsia.serving.intake.images.forms import Url
from intarsia.serving.intake.images.rows import ImageRows
from intarsia.serving.intake.tensors import to_array

# A part's type, and the key of its content.
_CONTENT = {
    "text": "text",
    "refusal": "refusal",
    "token_ids": "token_ids",
    "prompt_embeds": "data",
    "soft_prompt": "name",
    "encoder": "data",
    "image_url": "image_url",
    "image_embeds": "image_embeds",
    "image_pil": "image_pil",
}


@dataclass(frozen=True)
class Insert:
    kind: Literal["ids", "rows", "image", "soft_prompt", "encoder"]
    content: Any
    field: str
    name: str | None = None  # of the soft prompt or the encoder; or an image's uuid


# A prompt before tokenizing. None keeps the texts on its two sides from forming one token.
Segments: TypeAlias = list[str | Insert | None]


def read_part(part: Any, field: str) -> str | Insert:
    """A typed dict, as over HTTP; or bare text, ids, rows or an image."""
    if isinstance(part, str):
        return part
    if isinstance(part, Image.Image | ImageRows):
        return Insert("image", part, field)
    if not isinstance(part, Mapping):
        array = to_array(part, field)
        return Insert(
            "ids" if array.ndim == 1 and (array.dtype.kind in "iu" or not array.size) else "rows", array, field
        )

    kind = part.get("type") or next((name for name in _CONTENT if name.startswith("image") and name in part), None)
    if not isinstance(kind, str) or kind not in _CONTENT:
        raise InputError(f"{field} must have one of these as its type: {', '.join(_CONTENT)}.", field)
    for key in _CONTENT.values():
        if key not in (_CONTENT[kind], "name") and _is_given(part.get(key)):
            raise InputError(f"{field} is of type {kind}, and so its {key!r} would be lost; make it a part.", field)
    content, uuid = part.get(_CONTENT[kind]), part.get("uuid")
    if kind.startswith("image"):
        if not isinstance(uuid, str | None):
            raise InputError(f"{field}.uuid must be text.", field)
        return Insert("image", _image(kind, content, field), field, uuid)
    if kind in ("soft_prompt", "encoder") and content is not None:
        if not isinstance(name := part.get("name"), str):
            raise InputError(f"{field} is of type {kind}, and so needs a name.", field)
        return Insert("encoder" if kind == "encoder" else "soft_prompt", content, field, name)
    if content is None or (kind in ("text", "refusal") and not isinstance(content, str)):
        raise InputError(f"{field} is of type {kind}, and so needs {_CONTENT[kind]!r}.", field)
    return content if kind in ("text", "refusal") else Insert("ids" if kind == "token_ids" else "rows", content, field)


def _is_given(value: Any) -> bool:
    """Tables and client libraries fill a part's other keys with None or an empty text."""
    return value is not None and not (isinstance(value, str) and not value)


def _image(kind: str, content: Any, field: str) -> Any:
    if kind == "image_url":
        url = content.get("url") if isinstance(content, Mapping) else content
        if not isinstance(url, str | None):
            raise InputError(f"{field}.image_url must be a URL, or an object with a url.", field)
        return Url(url) if url else None
    is_bare = kind == "image_embeds" and not isinstance(content, Mapping | ImageRows | None)
    return {"image_embeds": content} if is_bare else content
