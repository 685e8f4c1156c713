"""Puts the images of `multi_modal_data` where a prompt has their placeholders."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from intarsia.model.towers.vision import Vision
from intarsia.serving.errors import InputError
from intarsia.serving.intake.forms import read_vector
from intarsia.serving.intake.images import forms
from intarsia.serving.intake.parts import Insert, Segments


def place_images(
    parts: Sequence[str | Insert],
    form: dict[str, Any],
    vision: Vision | None,
    placeholder: str | None,
    row_token: str | None,
) -> list[Segments]:
    """Each part, with the images of `multi_modal_data` in the places of its placeholders.

    `row_token` is the token that the model's processor writes for each row. On most models it is the placeholder.
    """
    images = _listed_images(form, vision)
    if vision is None or not (images or "multi_modal_data" in form):
        return [[part] for part in parts]
    between: list[list[str | Insert]] = []
    is_expanded = False
    for part in parts:
        if isinstance(part, str):
            between.append(list(part.split(placeholder)) if placeholder else [part])
            is_expanded |= row_token not in (None, placeholder) and str(row_token) in part
        elif part.kind == "ids":
            ids = read_vector(part.content, part.field, "iu")
            edges = [-1, *np.flatnonzero(ids == vision.placeholder_id), len(ids)]
            between.append([replace(part, content=ids[start + 1 : end]) for start, end in pairwise(edges)])
            is_expanded |= vision.token_id != vision.placeholder_id and vision.token_id in ids
        else:
            between.append([part])
    name = placeholder or vision.placeholder_id
    if images and is_expanded:
        raise InputError(
            f"The prompt's images have already been expanded by a processor; send one placeholder ({name}) for each.",
            "multi_modal_data",
        )
    if (places := sum(len(stretches) - 1 for stretches in between)) != len(images):
        raise InputError(
            f"multi_modal_data has {len(images)} images, but the prompt has {places} placeholders ({name}); "
            "each image needs exactly one, which no processor has expanded.",
            "multi_modal_data",
        )
    left = iter(images)
    return [[first, *(x for after in rest for x in (next(left), after))] for first, *rest in between]


def _listed_images(form: dict[str, Any], vision: Vision | None) -> list[Insert]:
    field, data, uuids = "multi_modal_data", form.get("multi_modal_data", {}), form.get("multi_modal_uuids", {})
    if not all(isinstance(given, Mapping) and set(given) <= {"image"} for given in (data, uuids)):
        raise InputError(f"{field} and multi_modal_uuids must be dicts whose only key is 'image'.", field)
    if data.get("image") is None and not uuids:
        return []
    if vision is None:
        raise InputError(f"{field} has an image, but this model takes only text and rows.", field)
    images = forms.split(data.get("image"), vision, f"{field}['image']")
    names = uuids.get("image") or [None] * len(images)
    names = list(names) if isinstance(names, list | tuple) else [names]
    images = [None] * len(names) if data.get("image") is None else images
    if len(names) != len(images) or not all(isinstance(name, str | None) for name in names):
        raise InputError(f"multi_modal_uuids must have a text or None for each of {len(images)} images.", field)
    return [Insert("image", x, f"{field}['image'][{at}]", names[at]) for at, x in enumerate(images)]
