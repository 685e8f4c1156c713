"""Lists the types of part that a user may write, and sorts a given part into its kind without decoding it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from PIL import Image

from intarsia.serving.inputs.multimodal.audio.inputs import EncodedFile
from intarsia.serving.inputs.multimodal.images.rows import ImageRows
from intarsia.serving.inputs.multimodal.kinds import MEDIA
from intarsia.serving.inputs.multimodal.placed_rows import PlacedRows
from intarsia.serving.inputs.multimodal.urls import Url
from intarsia.serving.inputs.multimodal.video.rows import VideoRows
from intarsia.serving.inputs.prompt.parts import DataPart, Part
from intarsia.serving.inputs.tensors.conversion import to_array
from intarsia.serving.types.errors import InputError


class _PartType(NamedTuple):
    kind: str
    content_key: str
    needs_name: bool = False
    takes_uuid: bool = False  # All media take one, whatever this says.
    other_keys: tuple[str, ...] = ()


# The keys are what a part that is a dict may have as its "type".
_PART_TYPES = {
    "text": _PartType("text", "text"),
    "refusal": _PartType("text", "refusal"),
    "token_ids": _PartType("ids", "token_ids"),
    "prompt_embeds": _PartType("rows", "data", takes_uuid=True),
    "soft_prompt": _PartType("soft_prompt", "name", needs_name=True),
    "encoder": _PartType("encoder", "data", needs_name=True, takes_uuid=True),
    "latent": _PartType("latent", "steps", other_keys=("hook",)),
    "kv_prefix": _PartType("kv_prefix", "keys", takes_uuid=True, other_keys=("values",)),
    "image_url": _PartType("image", "image_url"),
    "image_embeds": _PartType("image", "image_embeds"),
    "image_pil": _PartType("image", "image_pil"),
    "video_url": _PartType("video", "video_url"),
    "video_embeds": _PartType("video", "video_embeds"),
    "input_video": _PartType("video", "input_video"),
    "input_audio": _PartType("audio", "input_audio"),
    "audio_url": _PartType("audio", "audio_url"),
    "audio_embeds": _PartType("audio", "audio_embeds"),
}
_CONTENT_KEYS = {part_type.content_key for part_type in _PART_TYPES.values()}
_COMMON_KEYS = ("type", "name", "uuid", "position_ids")
# Other libraries put these on a part, and they ask nothing of the model.
_HARMLESS_KEYS = ("cache_control", "prompt_cache_breakpoint", "annotations", "logprobs", "detail", "id", "index")
# transformers' types of part map to ours for content that is no URL. Each has its content under its own name or "url".
_TRANSFORMERS_TYPES = {"image": "image_pil", "video": "input_video", "audio": "input_audio"}
_URL = re.compile(r"\s*(https?|data|file):", re.IGNORECASE)


def read_part(given: Any, field: str) -> Part:
    """Reads a typed dict, as over HTTP, or bare text, ids, rows, an image or a video's rows."""
    if isinstance(given, str):
        return given
    if isinstance(given, Image.Image | ImageRows):
        return DataPart("image", given, field)
    if isinstance(given, VideoRows):
        return DataPart("video", given, field)
    if isinstance(given, Mapping):
        return _read_typed_part(_in_our_terms(given, field), field)
    array = to_array(given, field)
    is_ids = array.ndim == 1 and (array.dtype.kind in "iu" or not array.size)
    return DataPart("ids" if is_ids else "rows", array, field)


def _in_our_terms(given: Mapping[str, Any], field: str) -> Mapping[str, Any]:
    """Rewrites media that are written as in transformers' chats, and leaves any other part as it is."""
    kind = given.get("type")
    if not isinstance(kind, str) or kind not in _TRANSFORMERS_TYPES:
        return given
    rest = dict(given)
    contents = [content for key in (kind, "url", "path") if not _is_filler(content := rest.pop(key, None))]
    if len(contents) != 1:
        raise InputError(f"{field} is of type {kind}, and so needs either {kind!r} or 'url'.", field)
    [content] = contents
    is_url = isinstance(content, str) and _URL.match(content)
    type_name = f"{kind}_url" if is_url else _TRANSFORMERS_TYPES[kind]
    return rest | {"type": type_name, type_name: content}


def _is_filler(value: Any) -> bool:
    """Returns True for None and the empty text, with which tables and client libraries fill a part's other keys."""
    return value is None or (isinstance(value, str) and not value)


def _read_typed_part(given: Mapping[str, Any], field: str) -> Part:
    type_name = given.get("type") or _implied_type(given)
    if not isinstance(type_name, str) or type_name not in _PART_TYPES:
        raise InputError(f"{field} must have one of these as its type: {', '.join(_PART_TYPES)}.", field)
    _check_keys(given, type_name, field)
    part_type = _PART_TYPES[type_name]
    content = given.get(part_type.content_key)

    position_ids = given.get("position_ids")
    if position_ids is not None and part_type.kind != "rows":
        raise InputError(f"{field} is of type {type_name}, and only prompt_embeds take position_ids.", field)
    uuid = given.get("uuid") if part_type.takes_uuid or part_type.kind in MEDIA else None
    if not isinstance(uuid, str | None):
        raise InputError(f"{field}.uuid must be text.", field)
    uuid = uuid or None  # Tables and client libraries fill the keys that a part lacks with an empty text.

    if part_type.kind in MEDIA:
        return DataPart(part_type.kind, _media_content(type_name, content, field), field, uuid=uuid)
    if (content is None and uuid is None) or (part_type.kind == "text" and not isinstance(content, str)):
        raise InputError(f"{field} is of type {type_name}, and so needs {part_type.content_key!r}.", field)
    if part_type.kind == "text":
        return str(content)
    if not part_type.needs_name:
        options = {key: given.get(key) for key in part_type.other_keys}
        return DataPart(part_type.kind, content, field, uuid=uuid, position_ids=position_ids, options=options)
    name = given.get("name")
    if not isinstance(name, str):
        raise InputError(f"{field} is of type {type_name}, and so needs a name.", field)
    return DataPart(part_type.kind, content, field, name, uuid)


def _implied_type(given: Mapping[str, Any]) -> str | None:
    """Returns the type that a part's keys imply. Only media may leave their type out."""
    for type_name, part_type in _PART_TYPES.items():
        if part_type.kind in MEDIA and part_type.content_key in given:
            return type_name
    return None


def _check_keys(given: Mapping[str, Any], type_name: str, field: str) -> None:
    """Refuses a key that would be dropped although its writer meant something by it."""
    own_keys = _PART_TYPES[type_name].content_key, *_PART_TYPES[type_name].other_keys
    for key, value in given.items():
        if _is_filler(value) or key in own_keys or key in _COMMON_KEYS or key in _HARMLESS_KEYS:
            continue
        if key in _CONTENT_KEYS:
            raise InputError(
                f"{field} is of type {type_name}, and so its {key!r} would be lost; make it a part.", field
            )
        known = ", ".join(dict.fromkeys([*_COMMON_KEYS, *own_keys]))
        raise InputError(f"{field} has the key {key!r:.64}, which is not supported; these are: {known}.", field)


def _media_content(type_name: str, content: Any, field: str) -> Any:
    if type_name.endswith("_url"):
        url = content.get("url") if isinstance(content, Mapping) else content
        if not isinstance(url, str | None):
            raise InputError(f"{field}.{type_name} must be a URL, or an object with a url.", field)
        return Url(url) if url else None
    if type_name.endswith("_embeds") and not isinstance(content, Mapping | PlacedRows | None):
        return {type_name: content}  # A bare array could be taken for pixels or samples.
    if type_name == "input_audio" and isinstance(content, Mapping) and content.keys() <= {"data", "format"}:
        data = content.get("data")  # The file itself says what its format is.
        return None if _is_filler(data) else EncodedFile(data)
    return content
