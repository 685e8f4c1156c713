"""Puts the images, videos and clips of `multi_modal_data` where a prompt has their placeholders."""

from collections.abc import Mapping, Sequence
from typing import Any

from intarsia.serving.inputs.multimodal.kinds import MEDIA, not_taken
from intarsia.serving.inputs.multimodal.placeholders import Placeholder
from intarsia.serving.inputs.multimodal.reader import MediaReader
from intarsia.serving.inputs.prompt.parts import DataPart, Part
from intarsia.serving.types.errors import InputError

_FIELD = "multi_modal_data"


def fill_placeholders(
    parts: Sequence[Part], fields: Mapping[str, Any], readers: Mapping[str, MediaReader[Any]]
) -> list[list[Part]]:
    """Splits each part at its placeholders, and puts the media there. Returns one list for each part."""
    data = fields.get(_FIELD, {})
    uuids = fields.get("multi_modal_uuids", {})
    for given in (data, uuids):
        if not isinstance(given, Mapping) or not given.keys() <= MEDIA.keys():
            raise InputError(f"{_FIELD} and multi_modal_uuids must be dicts of 'image', 'video' or 'audio'.", _FIELD)
    groups = [[part] for part in parts]
    for kind in MEDIA:
        media = _read_media(kind, data.get(kind), uuids.get(kind), readers)
        # A placeholder that has no ids is ordinary text, which a prompt may have for its own reasons.
        if kind in readers and (media or (_FIELD in fields and readers[kind].placeholder.ids)):
            groups = _fill(groups, media, kind, readers[kind].placeholder)
    return groups


def _fill(groups: list[list[Part]], media: list[DataPart], kind: str, placeholder: Placeholder) -> list[list[Part]]:
    several = MEDIA[kind].several
    name = placeholder.token or list(placeholder.ids)
    if media and any(placeholder.is_expanded_in(part) for group in groups for part in group):
        raise InputError(
            f"The prompt's {several} have already been expanded by a processor; "
            f"send one placeholder ({name}) for each.",
            _FIELD,
        )
    split_groups = [[placeholder.split(part) for part in group] for group in groups]
    places = sum(len(split_part) - 1 for group in split_groups for split_part in group)
    if places != len(media):
        raise InputError(
            f"multi_modal_data has {len(media)} {several}, but the prompt has {places} placeholders ({name}); "
            "each needs exactly one, which no processor has expanded.",
            _FIELD,
        )

    unplaced = iter(media)
    filled: list[list[Part]] = []
    for split_group in split_groups:
        filled.append([])
        for first, *rest in split_group:
            filled[-1].append(first)
            for after_placeholder in rest:
                filled[-1] += [next(unplaced), after_placeholder]
    return filled


def _read_media(kind: str, given: Any, uuids: Any, readers: Mapping[str, MediaReader[Any]]) -> list[DataPart]:
    if given is None and not uuids:
        return []
    field = f"{_FIELD}[{kind!r}]"
    if kind not in readers:
        raise not_taken(kind, readers, field, _FIELD)
    items = readers[kind].split(given, field)
    uuids = uuids or [None] * len(items)
    if not isinstance(uuids, list | tuple):
        uuids = [uuids]
    if given is None:  # Each is given by its uuid alone.
        items = [None] * len(uuids)
    if len(uuids) != len(items) or not all(isinstance(uuid, str | None) for uuid in uuids):
        several = MEDIA[kind].several
        raise InputError(f"multi_modal_uuids must have a text or None for each of {len(items)} {several}.", _FIELD)
    return [DataPart(kind, item, f"{field}[{index}]", uuid=uuids[index] or None) for index, item in enumerate(items)]
