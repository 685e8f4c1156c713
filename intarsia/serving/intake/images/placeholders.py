"""Puts the images of `multi_modal_data` where a prompt has their placeholders."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from intarsia.model.vision.base import Vision
from intarsia.serving.errors import InputError
from intarsia.serving.intake.forms import read_vector
from intarsia.serving.intake.images import forms
from intarsia.serving.intake.parts import Insert, Segments


def place_images(
    parts: Sequence[str | Insert], form: dict[str, Any], vision: Vision | None, placeholder: str | None
) -> list[Segments]:
    """Each part, with the images of `multi_modal_data` in the places of its placeholders."""
    images = _listed_images(form, vision)
    if vision is None or "multi_modal_data" not in form:
        return [[part] for part in parts]
    between: list[list[str | Insert]] = []
    for part in parts:
        if isinstance(part, str):
            between.append(list(part.split(placeholder)) if placeholder else [part])
        elif part.kind == "ids":
            ids = read_vector(part.content, part.field, "iu")
            edges = [-1, *np.flatnonzero(ids == vision.placeholder_id), len(ids)]
            between.append([replace(part, content=ids[start + 1 : end]) for start, end in pairwise(edges)])
        else:
            between.append([part])
    if (places := sum(len(stretches) - 1 for stretches in between)) != len(images):
        raise InputError(
            f"multi_modal_data has {len(images)} images, but the prompt has {places} placeholders "
            f"({placeholder or vision.placeholder_id}); each image needs exactly one.",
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
